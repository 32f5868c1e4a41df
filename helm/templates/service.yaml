apiVersion: v1
kind: Service
metadata:
  {{- include "mkgc.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # An unready replica's metrics are needed to diagnose it.
  publishNotReadyAddresses: true
  selector:
    {{- include "mkgc.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.port }}, targetPort: metrics}
