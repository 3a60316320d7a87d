# A value that is not listed here is refused.

image:
  # Required. The chart of a release has that release's own registry here.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  # As sha256:HEX. If set, it decides which image runs, whatever the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Used in the names and ownership tags of Azure resources. When you replace another controller manager, give the name that
# it had: under any other name, the controller manager changes no Service.
clusterName: kubernetes

cloudConfig:
  # A file on the control plane's nodes. Its folder is mounted, so certificates beside it can be read too.
  hostPath: /etc/kubernetes/azure.json
  # A Secret in the release's namespace. If set, it is used instead of the file.
  secretName: ""
  secretKey: cloud-config

# The range of pod addresses, or one of each family with a comma between. Leave it empty if the network plugin gives pods
# their addresses and routes; the two keys after it then do nothing.
clusterCIDR: ""
allocateNodeCIDRs: true
configureCloudRoutes: true

# Signs in to Azure with a token of the pod's ServiceAccount. No webhook is needed. The identity in Entra ID needs a federated
# credential for the subject system:serviceaccount:NAMESPACE:RELEASE.
workloadIdentity:
  enabled: false
  # If empty, those of the cloud config are used.
  clientId: ""
  tenantId: ""
  audience: api://AzureADTokenExchange

# Each replica takes securePort on its node, so there can be no more replicas than nodes to run them.
replicas: 2
# With more than one replica, a drain waits until another is ready.
podDisruptionBudget:
  enabled: true
# The chart adds the labelSelector to each.
topologySpreadConstraints:
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
affinity: {}
priorityClassName: system-cluster-critical
securePort: 10268
verbosity: 2
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
serviceAccountAnnotations: {}
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 512Mi}
nodeSelector:
  node-role.kubernetes.io/control-plane: ""
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: node-role.kubernetes.io/master, operator: Exists}
  - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
  - {key: node.kubernetes.io/network-unavailable, operator: Exists}

# With the node manager, each Linux node initialises itself from instance metadata, which costs no request to ARM. The
# controller manager initialises all other Nodes, such as those with Windows.
nodeManager:
  enabled: false
  # Each of the next three installs the node manager too. See docs/draining.md.
  # Show Azure's notices of evictions and maintenance on the Node. Azure then delays users' own restarts of its VM.
  scheduledEvents: false
  # The same, and let a restart or a deletion start as soon as the Node has drained.
  acknowledgeScheduledEvents: false
  # Answer the load balancer's shared probe on this port, such as 10356, and fail it while the Node drains. Once this has
  # rolled out, set clusterServiceSharedLoadBalancerHealthProbePort to it. Undo that before you change this.
  healthProbePort: 0
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 64Mi}

# Take a draining Node out of rotation by setting its members of the backend pools to adminState Down. The cloud config's
# loadBalancerBackendPoolConfigurationType must be nodeIP. See docs/draining.md.
adminStateDrain: false

# Has the API server warn of a mistake in a Service's annotations as it is applied. Left out before Kubernetes 1.30.
admissionPolicy:
  enabled: true
  # Refuse a value that cannot be used. An unknown key is only ever warned of.
  deny: false
  # Also judge the probe annotations of Services with externalTrafficPolicy Cluster. Turn this on unless the cloud config has
  # clusterServiceLoadBalancerHealthProbeMode: shared, under which those annotations are not read.
  clusterServiceProbes: false

monitoring:
  # This and the next need the Prometheus Operator. Its Prometheus may select them by labels.
  serviceMonitor:
    enabled: false
    labels: {}
    # If empty, Prometheus' own.
    interval: ""
    # If empty, the certificate is not verified, since it is self-signed unless extraArgs has --tls-cert-file.
    tlsConfig: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # If empty, the release's.
    namespace: ""
    # If empty, grafana_dashboard: "1".
    labels: {}

# Serves cluster-autoscaler's externalgrpc provider at RELEASE-autoscaler.NAMESPACE.svc.
autoscaler:
  enabled: false
  port: 8086
  # A Secret with tls.crt and tls.key for that name, and ca.crt for the autoscaler's client certificate.
  tlsSecretName: ""
  # Each as MIN:MAX:NAME.
  nodes: []
  # Each as label:KEY=VALUE,KEY=VALUE.
  autoDiscovery: []
