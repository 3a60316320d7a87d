{{- /* `cargo xtask docs` writes admission-rules.json from the annotations' declarations. */}}
{{- if and (.Values.admissionPolicy).enabled (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $rules := .Files.Get "admission-rules.json" | fromJson }}
{{- $clusterServiceProbes := dict "name" "clusterServiceProbes" "expression" (.Values.admissionPolicy.clusterServiceProbes | default false | toString) }}
{{- $actions := dict "keys" "Warn" "values" (.Values.admissionPolicy.deny | default false | ternary "Deny" "Warn") }}
{{- range $part, $action := $actions }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $.Release.Name }}-annotation-{{ $part }}
spec:
  # A list that is too long to check within CEL's cost limit is let through.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [services], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: wants-a-load-balancer-of-ours
      expression: object.spec.type == 'LoadBalancer' && !has(object.spec.loadBalancerClass) && !has(object.metadata.deletionTimestamp)
  variables: {{- toYaml (prepend $rules.variables $clusterServiceProbes) | nindent 4 }}
  validations: {{- toYaml (get $rules $part) | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $.Release.Name }}-annotation-{{ $part }}
spec:
  policyName: {{ $.Release.Name }}-annotation-{{ $part }}
  validationActions: [{{ $action }}]
{{- end }}
{{- end }}
