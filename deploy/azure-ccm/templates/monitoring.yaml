{{- $monitoring := .Values.monitoring | default dict }}
{{- if ($monitoring.serviceMonitor).enabled }}
{{- $labels := dict "app.kubernetes.io/component" "metrics" | merge (include "azure-ccm.selector" . | fromJson) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  clusterIP: None
  selector: {{ include "azure-ccm.selector" . }}
  ports:
    - {name: https, port: {{ .Values.securePort }}, targetPort: https}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ $monitoring.serviceMonitor.labels | default dict | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  endpoints:
    - port: https
      scheme: https
      {{- with $monitoring.serviceMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      # Prometheus' own ServiceAccount, which needs `get` on the URL /metrics, as it does for the API server.
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      tlsConfig: {{ $monitoring.serviceMonitor.tlsConfig | default (dict "insecureSkipVerify" true) | toJson }}
{{- end }}
{{- if ($monitoring.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ $monitoring.prometheusRule.labels | default dict | toJson }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ $monitoring.dashboard.namespace | default .Release.Namespace }}
  labels: {{ $monitoring.dashboard.labels | default (dict "grafana_dashboard" "1") | toJson }}
data:
  azure-ccm.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
