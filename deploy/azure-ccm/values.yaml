image:
  # Where you pushed the image that `cargo xtask image` makes. Required.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The root of the names of Azure resources. When you replace another controller manager, give the name that it had:
# under any other, every Service gets a new address.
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

replicas: 2
securePort: 10268
verbosity: 2
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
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

# With this, each Linux node initialises itself from instance metadata, which costs no request to ARM. Without it, the
# controller manager initialises all Nodes.
nodeManager:
  enabled: false
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 64Mi}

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
