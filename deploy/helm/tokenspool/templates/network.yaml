{{- /* Who may reach each part. Whoever reaches Redis with its password can read every job. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $callers := dict "api" list "worker" list "redis" (list "api" "worker" "publisher") "postgresql" (list "api") }}
{{- range $component, $from := $callers }}
{{- $labels := include "tokenspool.labels" (list $ $component) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  {{- if eq $component "api" }}
  ingress:
    - ports: [{port: http}]
      {{- with $.Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
  {{- else if $from }}
  ingress:
    - ports: [{port: {{ $component }}}]
      from:
        {{- range $from }}
        - podSelector:
            matchLabels: {{- include "tokenspool.labels" (list $ .) | nindent 14 }}
        {{- end }}
  {{- end }}
{{- end }}
{{- end }}
