apiVersion: 1
providers:
  - name: prefrontal
    type: file
    options:
      path: /etc/grafana/dashboards
