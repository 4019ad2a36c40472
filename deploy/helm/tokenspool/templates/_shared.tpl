{{/* The parts that the templates share. */}}

{{/* A part's labels, from (list $ COMPONENT). They also select its pods. */}}
{{- define "tokenspool.labels" -}}
app.kubernetes.io/name: tokenspool
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/*
A new release converts the store only once every older process has stopped, which a rolling update
would wait for in vain. So a Deployment's name ends in the store's format: an upgrade to another
format deletes the old Deployments whole, and any other rolls.
*/}}
{{- define "tokenspool.format" -}}
v{{ .Chart.Annotations.storeFormat }}
{{- end }}

{{- define "tokenspool.secret" -}}
{{ .Values.existingSecret | default (printf "%s-secrets" .Release.Name) }}
{{- end }}

{{/* A variable, from (list NAME SECRET KEY). */}}
{{- define "tokenspool.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}

{{- define "tokenspool.redisEnv" -}}
{{- if .Values.redis.urlSecret -}}
{{ include "tokenspool.fromSecret" (list "TOKENSPOOL_REDIS_URL" .Values.redis.urlSecret "url") }}
{{- else -}}
{{ include "tokenspool.fromSecret" (list "REDIS_PASSWORD" (include "tokenspool.secret" .) "redis-password") }}
- name: TOKENSPOOL_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ .Release.Name }}-redis:6379
{{- end }}
{{- end }}

{{/* A map of options, as a container's arguments. */}}
{{- define "tokenspool.options" -}}
{{- range $name, $value := . }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $name }}
{{- end }}
{{- else if kindIs "slice" $value }}
- {{ printf "--%s=%s" $name (join "," $value) | quote }}
{{- else if kindIs "string" $value }}
- {{ printf "--%s=%s" $name $value | quote }}
{{- else if not (kindIs "invalid" $value) }}
- --{{ $name }}={{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every pod has, from (list $ USER FIELDS). */}}
{{- define "tokenspool.pod" -}}
{{- $user := index . 1 -}}
automountServiceAccountToken: false
{{- /* A Service named tokenspool would set TOKENSPOOL_PORT. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ $user }}
  runAsGroup: {{ $user }}
  fsGroup: {{ $user }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with last . }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* What every container has, from (list $ IMAGE RESOURCES). */}}
{{- define "tokenspool.container" -}}
image: {{ index . 1 | quote }}
imagePullPolicy: {{ (first .).Values.imagePullPolicy }}
resources: {{ last . | default dict | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A model's entry over the defaults of all workers, as JSON, from (list $ ENTRY). */}}
{{- define "tokenspool.worker" -}}
{{- $worker := mergeOverwrite (deepCopy (first .).Values.worker) (deepCopy (last .)) }}
{{- $_ := set $worker "cache" ((last .).cache | default (first .).Values.worker.cache) }}
{{- $_ := set $worker "name" ($worker.name | default $worker.model) }}
{{- $_ := set $worker "names" (prepend (keys ($worker.adapters | default dict) | sortAlpha) $worker.name | uniq) }}
{{- toJson $worker }}
{{- end }}

{{/* What a worker's container and its publisher's have in common, from (list $ WORKER OPTIONS). */}}
{{- define "tokenspool.workerContainer" -}}
{{- $worker := index . 1 -}}
command: [tokenspool, worker]
args:
  - {{ printf "--model=%s" $worker.model | quote }}
  - {{ printf "--name=%s" $worker.name | quote }}
  {{- range $name, $path := $worker.adapters }}
  - {{ printf "--adapter=%s=%s" $name $path | quote }}
  {{- end }}
  {{- include "tokenspool.options" (mergeOverwrite (last .) $worker.options) | indent 2 }}
env:
  {{- include "tokenspool.redisEnv" (first .) | nindent 2 }}
  - {name: HOME, value: /tmp}
  {{- with $worker.hfTokenSecret }}
  {{- include "tokenspool.fromSecret" (list "HF_TOKEN" . "token") | nindent 2 }}
  {{- end }}
  {{- with $worker.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: cache, mountPath: /cache}
  - {name: shm, mountPath: /dev/shm}
  {{- with $worker.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "tokenspool.workerVolumes" -}}
- {name: tmp, emptyDir: {}}
- {{ merge (dict "name" "cache") (.cache | default (dict "emptyDir" dict)) | toJson }}
- {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .sharedMemory | quote }}}}
{{- with .volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The Service of Redis or PostgreSQL, and its StatefulSet up to the pod's fields, from (list $ COMPONENT PORT). */}}
{{- define "tokenspool.store" -}}
{{- $component := index . 1 }}
{{- $name := printf "%s-%s" (first .).Release.Name $component }}
{{- $labels := include "tokenspool.labels" (list (first .) $component) }}
{{- $values := get (first .).Values $component -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: {{ $component }}, port: {{ last . }}, targetPort: {{ $component }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $values.storage | quote }}}
        {{- with $values.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "tokenspool.pod" (list (first .) 999 $values.pod) | nindent 6 }}
      terminationGracePeriodSeconds: 120
{{- end }}
