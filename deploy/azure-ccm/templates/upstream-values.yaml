{{- /*
Refuses the values of cloud-provider-azure's chart. The schema lets their three sections through, because a schema's error cannot
say what to use instead. Ignoring them would be worse: without its cluster's name, every Service would get a new address.
*/}}
{{- $lines := list }}
{{- range $section, $advice := .Files.Get "upstream-values.yaml" | fromYaml }}
  {{- range $key, $_ := get $.Values $section | default dict }}
    {{- $lines = append $lines (printf "%s.%s: %s" $section $key (get $advice $key | default "this chart has no such value")) }}
  {{- end }}
{{- end }}
{{- if $lines }}
  {{- fail (printf "these values belong to cloud-provider-azure's chart:\n  %s" (join "\n  " $lines)) }}
{{- end }}
