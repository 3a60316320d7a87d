{{- $workloadIdentity := .Values.workloadIdentity | default dict }}
{{- $tokenFolder := "/var/run/secrets/azure/tokens" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  # Pods take a port of their host, so an old one has to go before a new one can start there.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{ include "azure-ccm.selector" . }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: azure-ccm
        app.kubernetes.io/instance: {{ .Release.Name }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations: {{ .Values.podAnnotations | default dict | toJson }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      priorityClassName: {{ dig "priorityClassName" "system-cluster-critical" .Values.AsMap | quote }}
      # The pod network may depend on the routes that the controller manager makes.
      hostNetwork: true
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ .Values.affinity | default dict | toJson }}
      topologySpreadConstraints:
        {{- range .Values.topologySpreadConstraints }}
        - {{ merge (deepCopy .) (dict "labelSelector" (dict "matchLabels" (include "azure-ccm.selector" $ | fromJson))) | toJson }}
        {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: cloud-controller-manager
          image: {{ include "azure-ccm.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [cloud-controller-manager]
          args:
            - --cluster-name={{ .Values.clusterName }}
            {{- if include "azure-ccm.nodeManager" . }}
            - --node-manager-os=linux
            {{- end }}
            {{- if .Values.adminStateDrain }}
            - --enable-admin-state-drain=true
            {{- end }}
            - --enable-dynamic-reloading=true
            {{- if .Values.cloudConfig.secretName }}
            - --cloud-config=
            - --cloud-config-secret-namespace={{ .Release.Namespace }}
            - --cloud-config-secret-name={{ .Values.cloudConfig.secretName }}
            - --cloud-config-key={{ .Values.cloudConfig.secretKey }}
            {{- else }}
            - --cloud-config={{ .Values.cloudConfig.hostPath }}
            {{- end }}
            - {{ printf "--cluster-cidr=%s" (.Values.clusterCIDR | default "") | quote }}
            - --allocate-node-cidrs={{ and (not (empty .Values.clusterCIDR)) .Values.allocateNodeCIDRs }}
            - --configure-cloud-routes={{ include "azure-ccm.routes" . }}
            - --leader-elect=true
            - --secure-port={{ .Values.securePort }}
            - --v={{ .Values.verbosity }}
            {{- if .Values.autoscaler.enabled }}
            - --autoscaler-address=:{{ .Values.autoscaler.port }}
            - --autoscaler-tls-cert-file=/autoscaler/tls.crt
            - --autoscaler-tls-private-key-file=/autoscaler/tls.key
            - --autoscaler-client-ca-file=/autoscaler/ca.crt
            {{- range .Values.autoscaler.nodes }}
            - {{ printf "--autoscaler-nodes=%s" . | quote }}
            {{- end }}
            {{- range .Values.autoscaler.autoDiscovery }}
            - {{ printf "--autoscaler-node-group-auto-discovery=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- if $workloadIdentity.enabled }}
            - {name: AZURE_FEDERATED_TOKEN_FILE, value: {{ $tokenFolder }}/azure-identity-token}
            {{- with $workloadIdentity.clientId }}
            - {name: AZURE_CLIENT_ID, value: {{ quote . }}}
            {{- end }}
            {{- with $workloadIdentity.tenantId }}
            - {name: AZURE_TENANT_ID, value: {{ quote . }}}
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.securePort }}}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- include "azure-ccm.securityContext" . | nindent 12 }}
            {{- if .Values.cloudConfig.secretName }}
            runAsNonRoot: true
            runAsUser: 65532
            {{- end }}
          volumeMounts:
            {{- if not .Values.cloudConfig.secretName }}
            - {name: cloud-config, mountPath: {{ dir .Values.cloudConfig.hostPath }}, readOnly: true}
            {{- end }}
            {{- if .Values.autoscaler.enabled }}
            - {name: autoscaler, mountPath: /autoscaler, readOnly: true}
            {{- end }}
            {{- if $workloadIdentity.enabled }}
            - {name: azure-identity-token, mountPath: {{ $tokenFolder }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- if not .Values.cloudConfig.secretName }}
        - name: cloud-config
          hostPath: {path: {{ dir .Values.cloudConfig.hostPath }}, type: Directory}
        {{- end }}
        {{- if .Values.autoscaler.enabled }}
        - name: autoscaler
          secret: {secretName: {{ required "set autoscaler.tlsSecretName" .Values.autoscaler.tlsSecretName }}}
        {{- end }}
        {{- if $workloadIdentity.enabled }}
        - name: azure-identity-token
          projected:
            sources:
              - serviceAccountToken:
                  path: azure-identity-token
                  audience: {{ $workloadIdentity.audience | default "api://AzureADTokenExchange" | quote }}
                  expirationSeconds: 3600
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
