# For each value of cloud-provider-azure's chart, what to use in this one. templates/upstream-values.yaml refuses them with these words.
infra:
  clusterName: use clusterName
cloudControllerManager:
  enabled: the controller manager is always installed; use replicas=0 to stop it
  allocateNodeCidrs: use allocateNodeCIDRs
  bindAddress: add --bind-address to extraArgs
  caCertDir: the image has CA roots; for a private CA, use extraVolumes and extraVolumeMounts
  certDir: add --cert-dir to extraArgs
  cloudConfig: use cloudConfig.hostPath
  cloudConfigSecretName: use cloudConfig.secretName
  clusterCIDR: use clusterCIDR
  configureCloudRoutes: use configureCloudRoutes
  containerResourceManagement: use resources
  controllers: add --controllers to extraArgs
  enableDynamicReloading: leave it out; the config is always reloaded
  federatedTokenPath: use workloadIdentity.enabled
  hostNetworking: leave it out; the host's network is always used
  imageName: use image.repository, which includes the name
  imagePullPolicy: use image.pullPolicy
  imageRepository: use image.repository
  imageTag: use image.tag
  kubeAPIBurst: add --kube-api-burst to extraArgs
  kubeAPIQPS: add --kube-api-qps to extraArgs
  kubeconfig: add --kubeconfig to extraArgs
  leaderElect: leave it out; a leader is always elected
  leaderElectLeaseDuration: add --leader-elect-lease-duration to extraArgs
  leaderElectRenewDeadline: add --leader-elect-renew-deadline to extraArgs
  leaderElectRetryPeriod: add --leader-elect-retry-period to extraArgs
  logVerbosity: use verbosity
  master: add --master to extraArgs
  nodeSelector: use nodeSelector
  nodeStatusUpdateFrequency: add --node-status-update-frequency to extraArgs
  replicas: use replicas
  routeReconciliationPeriod: add --route-reconciliation-period to extraArgs
  securePort: use securePort
  tolerations: use tolerations
  useServiceAccountCredentials: leave it out; the chart's one ServiceAccount has the rights
cloudNodeManager:
  enabled: use nodeManager.enabled
  cloudConfig: add --cloud-config to nodeManager.extraArgs
  containerResourceManagement: use nodeManager.resources
  enableHealthProbeProxy: use nodeManager.healthProbePort=10356
  healthCheckPort: use nodeManager.healthProbePort
  healthProbeProxyImage: leave it out; the node manager answers the probe itself
  imageName: use image.repository; one image has every program
  imagePullPolicy: use image.pullPolicy
  imageRepository: use image.repository; one image has every program
  imageTag: use image.tag
  kubeAPIBurst: add --kube-api-burst to nodeManager.extraArgs
  kubeAPIQPS: add --kube-api-qps to nodeManager.extraArgs
  kubeconfig: add --kubeconfig to nodeManager.extraArgs
  logVerbosity: use verbosity
  master: add --master to nodeManager.extraArgs
  nodeStatusUpdateFrequency: add --node-status-update-frequency to nodeManager.extraArgs
  targetPort: add --health-probe-target-port to nodeManager.extraArgs
  useInstanceMetadata: add --use-instance-metadata to nodeManager.extraArgs
  waitRoutes: leave it out; it follows configureCloudRoutes
