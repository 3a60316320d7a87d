{{/*
`helm upgrade --reuse-values` leaves out the defaults that a newer chart has added. So the templates read such values as
`(.Values.parent).child`, which is empty, and no error, when the parent is missing.
*/}}

{{- define "azure-ccm.image" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* The labels that select the controller manager's pods, on one line. */}}
{{- define "azure-ccm.selector" -}}
{{ dict "app.kubernetes.io/name" "azure-ccm" "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- end }}

{{- define "azure-ccm.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* "true" if the controller manager keeps the route table, else "false". */}}
{{- define "azure-ccm.routes" -}}
{{ and (not (empty .Values.clusterCIDR)) .Values.configureCloudRoutes }}
{{- end }}

{{/* Not empty if the node manager is installed: for its own sake, or for a feature that needs it. */}}
{{- define "azure-ccm.nodeManager" -}}
{{- with .Values.nodeManager }}{{ if or .enabled .scheduledEvents .acknowledgeScheduledEvents .healthProbePort }}true{{ end }}{{ end }}
{{- end }}
