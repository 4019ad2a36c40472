{{- /* The API's processes, and the Service before them. */}}
{{- $api := .Values.api }}
{{- $labels := include "tokenspool.labels" (list . "api") }}
{{- $secret := include "tokenspool.secret" . }}
{{- $names := list }}
{{- range .Values.models }}
{{- $names = concat $names (include "tokenspool.worker" (list $ .) | fromJson).names | uniq }}
{{- end }}
{{- $options := dict "host" "0.0.0.0" "port" 8000 "grace" $api.graceSeconds "expect-model" $names }}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" (fromYaml $labels)) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ $api.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-api-{{ include "tokenspool.format" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $api.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
      tokenspool/store-format: {{ include "tokenspool.format" . }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
        tokenspool/store-format: {{ include "tokenspool.format" . }}
      annotations: {{ toJson $api.podAnnotations }}
    spec:
      {{- include "tokenspool.pod" (list . 10001 (merge (deepCopy $api.pod) (dict "topologySpreadConstraints" (list $spread)))) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $api.graceSeconds 10 }}
      containers:
        - name: api
          {{- include "tokenspool.container" (list . $api.image $api.resources) | nindent 10 }}
          command: [tokenspool, api]
          args:
            {{- include "tokenspool.options" (mergeOverwrite $options $api.options) | indent 12 }}
          env:
            {{- include "tokenspool.redisEnv" . | nindent 12 }}
            {{- include "tokenspool.fromSecret" (list "TOKENSPOOL_API_KEY" $secret "api-key") | nindent 12 }}
            {{- include "tokenspool.fromSecret" (list "TOKENSPOOL_METRICS_KEY" $secret "metrics-key") | nindent 12 }}
            {{- if .Values.postgresql.urlSecret }}
            {{- include "tokenspool.fromSecret" (list "TOKENSPOOL_DATABASE_URL" .Values.postgresql.urlSecret "url") | nindent 12 }}
            {{- else if .Values.postgresql.enabled }}
            {{- include "tokenspool.fromSecret" (list "PGPASSWORD" $secret "postgresql-password") | nindent 12 }}
            - name: TOKENSPOOL_DATABASE_URL
              value: postgresql://tokenspool@{{ .Release.Name }}-postgresql:5432/tokenspool
            {{- end }}
            - {name: HOME, value: /tmp}
            {{- with $api.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
          # None asks /ready, since an API must take jobs, and show the backlog, while no worker is up.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            # Half an hour, for a first start that converts the store.
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests still come for a moment after the pod has left its Service.
            preStop:
              exec:
                command: [sleep, "5"]
      volumes:
        - {name: tmp, emptyDir: {}}
