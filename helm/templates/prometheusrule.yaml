{{- define "mkgc.alerts" }}
{{- $jobMatcher := printf "job=%q" (include "mkgc.job" .) }}
{{- $job := printf "{%s}" $jobMatcher }}
{{- /* The metric excludes garbage outside the enforce* settings, but includes that of a complete dry run. */}}
{{- $dueSeconds := print "mkgc_oldest_due_garbage_seconds" $job }}
{{- if .Values.dryRun }}
{{- $dueSeconds = printf "%s unless on (cluster, pod) mkgc_garbage_dry_run%s > 0" $dueSeconds $job }}
{{- end }}
alerts:
  - alert: MkgcGarbageStays
    expr: max by (cluster) ({{ $dueSeconds }}) > {{ int .Values.monitoring.alerts.garbageStaysSeconds }}
    for: 5m
    severity: warning
    anchor: garbage-stays
    summary: Garbage is overdue on a worker.
    description: {{`Worker {{ $labels.cluster }} has had garbage due for {{ $value | humanizeDuration }}.`}}
  - alert: MkgcWorkerDown
    expr: max by (cluster) (mkgc_worker_up{{ $job }}) == 0
    for: 10m
    severity: warning
    anchor: worker-down
    summary: A worker cannot be read.
    description: {{`No replica can read worker {{ $labels.cluster }}, so its garbage is neither detected nor deleted.`}}
  - alert: MkgcBreakerOpen
    expr: max by (cluster) (mkgc_breaker_open{{ $job }}) == 1
    for: 2m
    severity: warning
    anchor: breaker-open
    summary: The circuit breaker holds a worker's orphans.
    description: {{`Worker {{ $labels.cluster }} runs orphaned jobs whose deletion on the manager mkgc did not observe.`}}
  # The circuit breaker has its own alert, and an administrator configures the other excluded guards.
  - alert: MkgcGarbageHeld
    expr: max by (cluster, guard) (mkgc_garbage_held{ {{- $jobMatcher }},guard!~"breaker|keep|paused|excluded_namespace|disabled_reason"}) > 0
    for: 10m
    severity: warning
    anchor: garbage-held
    summary: A guard holds mirrors that need a decision.
    description: {{`The guard {{ $labels.guard }} holds {{ $value }} mirrors on worker {{ $labels.cluster }}.`}}
  # mkgc reports an anomaly only after --stuck-after, so a short `for` is enough.
  - alert: MkgcAnomaly
    expr: max by (type) (mkgc_anomalies{{ $job }}) > 0
    for: 2m
    severity: warning
    anchor: anomaly
    summary: Workloads are in an inconsistent state that mkgc must not resolve by deleting.
    description: {{`The anomaly {{ $labels.type }} affects {{ $value }} Workloads.`}}
  - alert: MkgcQuotaStranded
    expr: max(mkgc_stranded_quota_workloads{{ $job }} - mkgc_stranded_quota_dry_run_workloads{{ $job }}) > 0
    for: 10m
    severity: warning
    anchor: quota-stranded
    summary: Evicted Workloads hold quota that mkgc cannot release.
    description: {{`The quota of {{ $value }} Workloads is stranded on the manager.`}}
  - alert: MkgcAuditLogUnwritable
    expr: min by (pod) (mkgc_audit_writable{{ $job }}) == 0
    for: 2m
    severity: critical
    anchor: audit-log-unwritable
    summary: A replica cannot write its audit log.
    description: {{`Replica {{ $labels.pod }} deletes nothing until it can write its audit log.`}}
  # absent() also fires when no replica is scraped at all.
  - alert: MkgcNoLeader
    expr: absent(mkgc_leader{{ $job }} == 1)
    for: 5m
    severity: critical
    anchor: no-leader
    summary: mkgc has no leader.
    description: No replica is the leader, or none is scraped, so garbage may remain undetected.
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $values := . }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (include "mkgc.metadata" $ | fromYaml) (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  groups:
    - name: mkgc
      rules:
        {{- range (include "mkgc.alerts" $ | fromYaml).alerts }}
        {{- if not (has .alert $values.disabled) }}
        - alert: {{ .alert }}
          expr: {{ quote .expr }}
          for: {{ .for }}
          labels:
            severity: {{ .severity }}
            # The aggregations drop these labels, and Alertmanager routes by them.
            namespace: {{ quote $.Release.Namespace }}
            job: {{ include "mkgc.job" $ | quote }}
          annotations:
            summary: {{ quote .summary }}
            description: {{ quote .description }}
            runbook_url: {{ printf "%s/operations.md#%s" (trimSuffix "/" $values.docsUrl) .anchor | quote }}
        {{- end }}
        {{- end }}
{{- end }}
{{- end }}
