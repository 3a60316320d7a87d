{{- define "azure-ccm.image" -}}
{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "azure-ccm.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "azure-ccm.routes" -}}
{{ and (ne .Values.clusterCIDR "") .Values.configureCloudRoutes }}
{{- end }}
