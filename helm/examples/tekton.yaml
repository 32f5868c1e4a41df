# A CI fleet whose jobs are all PipelineRuns. mkgc reads that kind from Kueue's configuration:
#   multiKueue:
#     externalFrameworks:
#       - name: PipelineRun.v1.tekton.dev
# Each worker's credentials need list, watch, get and delete on pipelineruns.tekton.dev.
settings:
  localQueueMetrics: true
  localQueueSelector: metrics=true
  # mkgc has no status patch for a PipelineRun, so it needs no permission on the manager's jobs.
  # It still reports stranded quota.
  releaseQuota: false
monitoring:
  podMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
