{{/* The --config file: the chart's settings, overridden by the user's. The roles are derived from it. */}}
{{- define "mkgc.settings" -}}
{{- $settings := dict
  "dryRun" .Values.dryRun
  "listen" (printf ":%d" (int .Values.port))
  "kueueNamespace" "kueue-system"
  "kueueConfigmap" "kueue-manager-config"
  "leaderElect" true
  "leaseName" (include "mkgc.name" .)
  "leaseNamespace" .Release.Namespace
  "events" true
  "releaseQuota" true
-}}
{{- if .Values.auditVolume.enabled -}}
  {{- $_ := set $settings "auditLog" "/var/log/mkgc" -}}
  {{- $_ := set $settings "auditMaxSize" (include "mkgc.auditMaxSize" .Values.auditVolume.size) -}}
{{- end -}}
{{- if .Values.workers.kubeconfigsSecret -}}
  {{- $_ := set $settings "kubeconfigs" "/etc/mkgc/kubeconfigs" -}}
{{- end -}}
{{- if .Values.workers.clusterProfileProviders -}}
  {{- $_ := set $settings "clusterprofileProviderFile" "/etc/mkgc/settings/providers.json" -}}
{{- end -}}
{{- range $key, $value := .Values.settings -}}
  {{- $_ := set $settings $key $value -}}
{{- end -}}
{{- if and (not $settings.leaderElect) (gt (int .Values.replicas) 1) -}}
  {{- fail "settings.leaderElect is false, so every replica would delete. Set replicas to 1." -}}
{{- end -}}
{{- if not (or .Values.workers.useKueueSecrets $settings.kubeconfigs $settings.workerContext $settings.clusterprofileProviderFile) -}}
  {{- fail "workers.useKueueSecrets is false, so mkgc has no worker credentials. Set workers.kubeconfigsSecret or workers.clusterProfileProviders." -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}

{{/* The ConfigMap's files. */}}
{{- define "mkgc.files" -}}
settings.yaml: |
  {{- include "mkgc.settings" . | nindent 2 }}
{{- with .Values.workers.clusterProfileProviders }}
providers.json: |
  {{- dict "providers" . | toPrettyJson | nindent 2 }}
{{- end }}
{{- end -}}
