{{- if .Values.autoscaler.enabled }}
# Only the leader listens. The name of a headless Service has every replica's address, and a client tries each until one
# answers, so it reaches the leader with no right to label pods and no replica kept unready.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-autoscaler
  namespace: {{ .Release.Namespace }}
spec:
  clusterIP: None
  selector: {{ include "azure-ccm.selector" . }}
  ports:
    - {name: grpc, port: {{ .Values.autoscaler.port }}}
{{- end }}
