{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- merge (include "mkgc.metadata" $ | fromYaml) (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mkgc.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      interval: {{ .interval }}
      # A LocalQueue's `namespace` label must not be replaced by the pod's.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "mkgc.job" $ | quote }} }
{{- end }}
{{- end }}
