{{- /* What values.schema.json cannot say, or not clearly. */}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,23}$" .Release.Name) }}
{{- fail "the release's name must begin with a letter and have at most 24 letters, digits and hyphens, since the names of its parts are made from it" }}
{{- end }}
{{- if not .Values.api.image }}
{{- fail "set api.image to an image that you have built with `docker build --target api .` and pushed" }}
{{- end }}
{{- if not .Values.models }}
{{- fail "name a model, as with --set models.qwen.model=Qwen/Qwen3-8B" }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "ingress.enabled needs ingress.host, such as llm.example.com" }}
{{- end }}
{{- if and .Values.postgresql.urlSecret (not .Values.postgresql.enabled) }}
{{- fail "postgresql.enabled=false means no archive at all; leave it on to use postgresql.urlSecret" }}
{{- end }}
{{- $given := dict "api" .Values.api.options }}
{{- range $key, $entry := .Values.models }}
{{- $worker := include "tokenspool.worker" (list $ $entry) | fromJson }}
{{- $_ := set $given (printf "models.%s" $key) $worker.options }}
{{- if not $worker.image }}
{{- fail "set worker.image to an image that you have built with `docker build --target worker .` and pushed" }}
{{- end }}
{{- if gt $worker.autoscaling.minReplicas $worker.autoscaling.maxReplicas }}
{{- fail (printf "models.%s: autoscaling.minReplicas is %v, above maxReplicas, %v" $key $worker.autoscaling.minReplicas $worker.autoscaling.maxReplicas) }}
{{- end }}
{{- end }}
{{- $cures := dict
  "redis-url" "set redis.urlSecret"
  "database-url" "set postgresql.urlSecret"
  "api-key" "set existingSecret"
  "metrics-key" "set existingSecret"
  "webhook-secret" "give TOKENSPOOL_WEBHOOK_SECRET in env, from a Secret"
  "engine-key" "give TOKENSPOOL_ENGINE_KEY in env, from a Secret"
  "port" "the Service has port 8000"
  "grace" "set api.graceSeconds"
  "model" "set it beside options"
  "name" "set it beside options"
  "adapter" "set adapters, beside options"
  "on-demand" "give each model an entry, and turn autoscaling on"
}}
{{- range $where, $options := $given }}
{{- range $name, $_ := $options }}
{{- with get $cures $name }}
{{- fail (printf "%s.options cannot have %s; %s" $where $name .) }}
{{- end }}
{{- end }}
{{- end }}
