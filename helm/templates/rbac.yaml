{{- /* mkgc's own permissions on the manager. */}}

{{- define "mkgc.rules.fleet" }}
{{- include "mkgc.rules.registry" (list "list" "watch") }}
{{- if or (and .localQueueMetrics .localQueueNamespaceSelector) (and .enforceNamespaceSelector (not .dryRun)) }}
# Evaluates enforceNamespaceSelector and localQueueNamespaceSelector.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
{{- end }}
{{- end }}

{{- define "mkgc.rules.workloads" }}
# A mirror's verdict depends on its manager Workload, which a live read confirms before each deletion.
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [get, list, watch]
{{- if .settings.localQueueMetrics }}
# Selects the LocalQueues that have metrics.
- apiGroups: [kueue.x-k8s.io]
  resources: [localqueues]
  verbs: [list, watch]
{{- end }}
{{- /* Only an evicted Workload has quota to release, and its reason is rejected or withdrawn. */}}
{{- $reasons := .settings.enforceReasons | default (list "rejected") }}
{{- if and .settings.releaseQuota (not .settings.dryRun) (or (has "rejected" $reasons) (has "withdrawn" $reasons)) }}
{{- include "mkgc.rules.quota" .jobKinds }}
{{- end }}
{{- end }}

{{- define "mkgc.rules.secrets" }}
# The workers' kubeconfigs. Each is read by the name in its MultiKueueCluster, so `list` is not needed.
- apiGroups: [""]
  resources: [secrets]
  {{- with .kueueSecretNames }}
  resourceNames: {{ toJson . }}
  {{- end }}
  verbs: [get]
{{- end }}

{{- define "mkgc.rules.clusterProfiles" }}
# The address and certificate authority of each worker that has a clusterProfileRef.
- apiGroups: [multicluster.x-k8s.io]
  resources: [clusterprofiles]
  verbs: [get, list, watch]
{{- end }}

{{- define "mkgc.rules.lease" }}
# Leader election. Kubernetes cannot restrict `create` by name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ quote .leaseName }}]
  verbs: [get, update]
{{- end }}

{{- if .Values.rbac.create }}
{{- $settings := include "mkgc.settings" . | fromYaml }}
{{- $account := dict "kind" "ServiceAccount" "name" (include "mkgc.serviceAccount" .) "namespace" .Release.Namespace }}
{{- $grant := dict "root" . "subjects" (list $account) }}

{{- $rules := include "mkgc.rules.fleet" $settings }}
{{- include "mkgc.role" (merge (dict "name" "fleet" "rules" $rules) $grant) }}

{{- $rules = include "mkgc.rules.workloads" (dict "settings" $settings "jobKinds" .Values.rbac.jobKinds) }}
{{- include "mkgc.role" (merge (dict "name" "workloads" "rules" $rules "namespaces" $settings.namespace) $grant) }}

{{- $rules = include "mkgc.rules.origin" $settings }}
{{- if .Values.workers.useKueueSecrets }}
{{- $rules = print $rules (include "mkgc.rules.secrets" .Values.workers) }}
{{- end }}
{{- if $settings.clusterprofileProviderFile }}
{{- $rules = print $rules (include "mkgc.rules.clusterProfiles" .) }}
{{- end }}
{{- include "mkgc.role" (merge (dict "name" "kueue" "rules" $rules "namespace" $settings.kueueNamespace) $grant) }}

{{- if and $settings.events (not $settings.dryRun) }}
{{- $rules = include "mkgc.rules.events" . }}
{{- $namespaces := and $settings.namespace (append $settings.namespace "default") }}
{{- include "mkgc.role" (merge (dict "name" "events" "rules" $rules "namespaces" $namespaces) $grant) }}
{{- end }}

{{- /* Revoking this role stops a previous leader when a dry run is configured while the rollout is blocked. */}}
{{- if and $settings.leaderElect (not $settings.dryRun) }}
{{- $rules = include "mkgc.rules.lease" $settings }}
{{- include "mkgc.role" (merge (dict "name" "lease" "rules" $rules "namespace" $settings.leaseNamespace) $grant) }}
{{- end }}
{{- end }}
