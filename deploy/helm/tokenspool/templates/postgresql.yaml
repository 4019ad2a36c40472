{{- /* The database of the archive. */}}
{{- if and .Values.postgresql.enabled (not .Values.postgresql.urlSecret) }}
{{ include "tokenspool.store" (list . "postgresql" 5432) }}
      containers:
        - name: postgresql
          {{- include "tokenspool.container" (list . .Values.postgresql.image .Values.postgresql.resources) | nindent 10 }}
          args: [postgres, -p, "5432"]
          env:
            - {name: POSTGRES_USER, value: tokenspool}
            - {name: POSTGRES_DB, value: tokenspool}
            {{- include "tokenspool.fromSecret" (list "POSTGRES_PASSWORD" (include "tokenspool.secret" .) "postgresql-password") | nindent 12 }}
            # It must own its folder, and the volume's own belongs to root.
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
          ports:
            - {name: postgresql, containerPort: 5432}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
          # Over TCP, since the server that sets the database up has only a socket.
          readinessProbe:
            exec:
              command: [pg_isready, -h, 127.0.0.1, -p, "5432", -U, tokenspool]
            periodSeconds: 5
            timeoutSeconds: 5
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
{{- end }}
