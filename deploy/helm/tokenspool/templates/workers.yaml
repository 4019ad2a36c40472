{{- /* Each model's workers. */}}
{{- range $key, $entry := .Values.models }}
{{- $worker := include "tokenspool.worker" (list $ $entry) | fromJson }}
{{- $format := include "tokenspool.format" $ }}
{{- $labels := printf "%s\ntokenspool/model: %q\ntokenspool/store-format: %s" (include "tokenspool.labels" (list $ "worker")) $key $format }}
{{- $device := "cpu" }}
{{- if $worker.gpus }}
{{- $device = until (int $worker.gpus) | join "+" }}
{{- $_ := set $worker "resources" (merge (dict "limits" (dict $worker.gpuResource $worker.gpus)) ($worker.resources | default dict)) }}
{{- $_ := set $worker.pod "tolerations" (append ($worker.pod.tolerations | default list) (dict "key" $worker.gpuResource "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-worker-{{ $key }}-{{ $format }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $worker.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  # A new worker may need the GPU of an old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  progressDeadlineSeconds: {{ add $worker.loadSeconds 600 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $worker.podAnnotations }}
    spec:
      {{- include "tokenspool.pod" (list $ 10001 $worker.pod) | nindent 6 }}
      # The pod's first process then reaps what an engine leaves behind.
      shareProcessNamespace: true
      # It hands its jobs back at once. An outside engine may take longer to stop.
      terminationGracePeriodSeconds: 30
      containers:
        - name: worker
          {{- include "tokenspool.container" (list $ $worker.image $worker.resources) | nindent 10 }}
          {{- include "tokenspool.workerContainer" (list $ $worker (dict "device" $device)) | nindent 10 }}
          # It has no liveness probe. It exits when it hangs, and must outlast an outage of Redis.
          startupProbe:
            exec:
              command: [tokenspool, health]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: {{ div (add $worker.loadSeconds 9) 10 }}
          readinessProbe:
            exec:
              command: [tokenspool, health]
            periodSeconds: 60
            timeoutSeconds: 10
            failureThreshold: 2
      volumes:
        {{- include "tokenspool.workerVolumes" $worker | nindent 8 }}
{{- end }}
