# For OpenShift's Kueue operator, with user workload monitoring enabled.
openshift: true
settings:
  kueueNamespace: openshift-kueue-operator
monitoring:
  podMonitor: {enabled: true}
  alerts: {enabled: true}
networkPolicy:
  enabled: true
  metricsFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: openshift-user-workload-monitoring
