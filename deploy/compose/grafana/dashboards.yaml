apiVersion: 1
providers:
  - name: itemfold
    type: file
    options:
      path: /etc/grafana/itemfold
