{{- if include "azure-ccm.nodeManager" . }}
{{- $name := printf "%s-node-manager" .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
spec:
  {{- if .Values.nodeManager.healthProbePort }}
  # A Node gets no new connections while nothing answers its probe. So the new pod starts first and shares the port, and the
  # old one stops only once the new one has stayed up. A containerPort would keep the two from running side by side.
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: azure-ccm-node-manager, app.kubernetes.io/instance: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: azure-ccm-node-manager, app.kubernetes.io/instance: {{ .Release.Name }}}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: cloud-node-manager
          image: {{ include "azure-ccm.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [cloud-node-manager]
          args:
            - --node-name=$(NODE_NAME)
            - --wait-routes={{ include "azure-ccm.routes" . }}
            {{- if or .Values.nodeManager.scheduledEvents .Values.nodeManager.acknowledgeScheduledEvents }}
            - --scheduled-events=true
            {{- end }}
            {{- if .Values.nodeManager.acknowledgeScheduledEvents }}
            - --acknowledge-scheduled-events=true
            {{- end }}
            {{- with .Values.nodeManager.healthProbePort }}
            - --health-probe-port={{ . }}
            {{- end }}
            - --v={{ .Values.verbosity }}
            {{- range .Values.nodeManager.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources: {{ toJson .Values.nodeManager.resources }}
          securityContext:
            {{- include "azure-ccm.securityContext" . | nindent 12 }}
            runAsNonRoot: true
            runAsUser: 65532
{{- end }}
