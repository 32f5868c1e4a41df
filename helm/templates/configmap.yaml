apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mkgc.metadata" . | nindent 2 }}
data:
  {{- include "mkgc.files" . | nindent 2 }}
