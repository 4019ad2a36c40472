{{- /* For each model, a Job that has it take jobs before its first worker has run. */}}
{{- define "tokenspool.publisher" -}}
{{- $root := first . }}
{{- $worker := last . -}}
metadata:
  labels: {{- include "tokenspool.labels" (list $root "publisher") | nindent 4 }}
spec:
  {{- include "tokenspool.pod" (list $root 10001 $root.Values.publisher.pod) | nindent 2 }}
  restartPolicy: OnFailure
  containers:
    - name: publisher
      {{- include "tokenspool.container" (list $root $worker.image $root.Values.publisher.resources) | nindent 6 }}
      {{- include "tokenspool.workerContainer" (list $root $worker (dict "publish" true)) | nindent 6 }}
  volumes:
    {{- include "tokenspool.workerVolumes" $worker | nindent 4 }}
{{- end }}
{{- if .Values.publisher.enabled }}
{{- range $key, $entry := .Values.models }}
{{- $pod := include "tokenspool.publisher" (list $ (include "tokenspool.worker" (list $ $entry) | fromJson)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so another pod needs another name.
  name: {{ $.Release.Name }}-publish-{{ $key }}-{{ sha256sum $pod | trunc 8 }}
  labels: {{- include "tokenspool.labels" (list $ "publisher") | nindent 4 }}
spec:
  # It fails until Redis is up.
  backoffLimit: 10
  template: {{- $pod | nindent 4 }}
{{- end }}
{{- end }}
