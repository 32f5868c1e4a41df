dryRun: false
networkPolicy:
  enabled: true
  metricsFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
monitoring:
  podMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
