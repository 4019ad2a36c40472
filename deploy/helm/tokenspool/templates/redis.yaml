{{- /* A Redis that has each write on disk before it answers, and never evicts. */}}
{{- if not .Values.redis.urlSecret }}
{{ include "tokenspool.store" (list . "redis" 6379) }}
      containers:
        - name: redis
          {{- include "tokenspool.container" (list . .Values.redis.image .Values.redis.resources) | nindent 10 }}
          command: [redis-server]
          args: [
            --port, "6379", --requirepass, $(REDISCLI_AUTH), --dir, /data, --save, "",
            --appendonly, "yes", --appendfsync, always,
            --maxmemory, {{ quote .Values.redis.maxmemory }}, --maxmemory-policy, noeviction]
          env:
            {{- include "tokenspool.fromSecret" (list "REDISCLI_AUTH" (include "tokenspool.secret" .) "redis-password") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
          # It has no liveness probe, which could end it in the middle of loading its file.
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli -p 6379 ping | grep -q PONG]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 10
{{- end }}
