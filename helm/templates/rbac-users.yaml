{{- /* Roles for users of the command line, bound to rbac.viewers, rbac.operators and rbac.auditReaders. */}}

{{- define "mkgc.rules.viewerWorkloads" }}
# A mirror's verdict depends on its manager Workload.
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [get, list]
# `mkgc explain` shows a Workload's Events.
- apiGroups: ["", events.k8s.io]
  resources: [events]
  verbs: [list]
{{- end }}

{{- define "mkgc.rules.operatorWorkloads" }}
# `mkgc apply` watches for a reactivation while it deletes.
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [watch]
{{- include "mkgc.rules.quota" .Values.rbac.jobKinds }}
{{- end }}

{{- define "mkgc.rules.auditReader" }}
{{- $pods := list }}
{{- range until (max .Values.replicas 1 | int) }}
{{- $pods = append $pods (printf "%s-%d" (include "mkgc.name" $) .) }}
{{- end }}
# Discovers the replicas.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list]
# Each replica serves its log on loopback only. resourceNames excludes the other pods in this namespace.
- apiGroups: [""]
  resources: [pods/portforward]
  resourceNames: {{ toJson $pods }}
  verbs: [get, create]
{{- end }}

{{- if .Values.rbac.create }}
{{- $settings := include "mkgc.settings" . | fromYaml }}
{{- $grant := dict "root" . "subjects" (concat (.Values.rbac.viewers | default list) (.Values.rbac.operators | default list) | uniq) }}

{{- $rules := include "mkgc.rules.registry" (list "list") }}
{{- include "mkgc.role" (merge (dict "name" "viewer-fleet" "rules" $rules) $grant) }}

{{- $rules = include "mkgc.rules.viewerWorkloads" . }}
{{- include "mkgc.role" (merge (dict "name" "viewer-workloads" "rules" $rules "namespaces" $settings.namespace) $grant) }}

{{- $rules = include "mkgc.rules.origin" $settings }}
{{- include "mkgc.role" (merge (dict "name" "viewer-kueue" "rules" $rules "namespace" $settings.kueueNamespace) $grant) }}

{{- /* Only with subjects, so that a default release contains no role with a write permission. */}}
{{- if .Values.rbac.operators }}
{{- $grant = dict "root" . "subjects" .Values.rbac.operators }}

{{- $rules = include "mkgc.rules.registry" (list "watch") }}
{{- include "mkgc.role" (merge (dict "name" "operator-fleet" "rules" $rules) $grant) }}

{{- $rules = include "mkgc.rules.operatorWorkloads" . }}
{{- include "mkgc.role" (merge (dict "name" "operator-workloads" "rules" $rules "namespaces" $settings.namespace) $grant) }}

{{- $rules = include "mkgc.rules.events" . }}
{{- $namespaces := and $settings.namespace (append $settings.namespace "default") }}
{{- include "mkgc.role" (merge (dict "name" "operator-events" "rules" $rules "namespaces" $namespaces) $grant) }}
{{- end }}

{{- if .Values.auditVolume.enabled }}
{{- $grant = dict "root" . "subjects" .Values.rbac.auditReaders }}
{{- $rules = include "mkgc.rules.auditReader" . }}
{{- include "mkgc.role" (merge (dict "name" "audit-reader" "rules" $rules "namespace" .Release.Namespace) $grant) }}
{{- end }}
{{- end }}
