{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "mkgc.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # Replicas that wait for Kueue must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "mkgc.selector" . | nindent 6 }}
{{- end }}
