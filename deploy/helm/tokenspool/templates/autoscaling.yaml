{{- /* KEDA reads each model's backlog from the API, with a key that opens nothing but figures. */}}
{{- $labels := include "tokenspool.labels" (list . "autoscaling") }}
{{- $isUsed := false }}
{{- range $key, $entry := .Values.models }}
{{- $worker := include "tokenspool.worker" (list $ $entry) | fromJson }}
{{- $scaling := $worker.autoscaling }}
{{- if $scaling.enabled }}
{{- $isUsed = true }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-{{ $key }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ $.Release.Name }}-worker-{{ $key }}-{{ include "tokenspool.format" $ }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  pollingInterval: 5
  # KEDA stops the last worker, and the HorizontalPodAutoscaler that it makes stops the others.
  cooldownPeriod: {{ $scaling.cooldownSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ min $scaling.cooldownSeconds 3600 }}
  triggers:
    - type: metrics-api
      metricType: AverageValue
      authenticationRef:
        name: {{ $.Release.Name }}-metrics
      metadata:
        url: http://{{ $.Release.Name }}-api.{{ $.Release.Namespace }}.svc:8000/v1/status?model={{ join "," $worker.names | urlquery }}
        valueLocation: backlog
        targetValue: {{ int $scaling.backlogPerWorker | quote }}
        authMode: bearer
{{- end }}
{{- end }}
{{- if $isUsed }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- $labels | nindent 4 }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ include "tokenspool.secret" . | quote }}, key: metrics-key}
{{- end }}
