{{- /* A Redis that has each write on disk before it answers, and never evicts. */}}
{{- if not .Values.redis.urlSecret }}
{{- $password := include "tokenspool.fromSecret" (list "REDISCLI_AUTH" (include "tokenspool.secret" .) "redis-password") }}
{{- $small := dict "requests" (dict "cpu" "10m" "memory" "16Mi") "limits" (dict "memory" "64Mi") }}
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
            {{- $password | nindent 12 }}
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
        # Deleted text stays in Redis's file until that is rewritten. The store counts its erasures.
        - name: eraser
          {{- include "tokenspool.container" (list . .Values.redis.image $small) | nindent 10 }}
          command: [sh, -c]
          args:
            - |
              trap 'kill $!; exit 0' TERM
              ask() { redis-cli -p 6379 "$@"; }
              while :; do
                count=`ask hget tokenspool:store erasures`
                if [ "$count" != "$covered" ] || ask info | grep -q aof_last_bgrewrite_status:err; then
                  ask bgrewriteaof | grep -q started && covered=$count
                fi
                sleep 300 & wait
              done
          env:
            {{- $password | nindent 12 }}
{{- end }}
