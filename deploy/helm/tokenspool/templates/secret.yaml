{{- /* The keys and passwords. Each is made once, and read back from the cluster at an upgrade. */}}
{{- if not .Values.existingSecret }}
{{- $name := include "tokenspool.secret" . }}
{{- $made := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tokenspool.labels" (list . "secrets") | nindent 4 }}
  annotations:
    # The volumes outlast an uninstall, and PostgreSQL's needs its password.
    helm.sh/resource-policy: keep
data:
  {{- range list "api-key" "metrics-key" "redis-password" "postgresql-password" }}
  {{ . }}: {{ get $made . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
