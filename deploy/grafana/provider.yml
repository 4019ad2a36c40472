apiVersion: 1
providers:
  - name: tokenspool
    type: file
    options: {path: /etc/grafana/dashboards}
