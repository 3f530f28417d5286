apiVersion: 1
providers:
  - name: gradwatch
    type: file
    folder: gradwatch
    folderUid: gradwatch
    options:
      path: /etc/gradwatch/dashboards
