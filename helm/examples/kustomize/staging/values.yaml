dryRun: true
replicas: 1
auditVolume:
  enabled: false
