{{/* RBAC rules that both mkgc's own roles and the users' roles include. */}}

{{- define "mkgc.rules.origin" }}
# Kueue's configuration contains the origin, which distinguishes this manager's mirrors from another's.
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ quote .kueueConfigmap }}]
  verbs: [get]
{{- end }}

{{/* Takes the verbs. */}}
{{- define "mkgc.rules.registry" }}
# Identifies the MultiKueue admission checks and the workers.
- apiGroups: [kueue.x-k8s.io]
  resources: [admissionchecks, multikueueclusters]
  verbs: {{ toJson . }}
# Identifies the workers that a MultiKueueConfig lists without a MultiKueueCluster.
- apiGroups: [kueue.x-k8s.io]
  resources: [multikueueconfigs]
  verbs: [list]
{{- end }}

{{/* Takes rbac.jobKinds. */}}
{{- define "mkgc.rules.quota" }}
{{- range . }}
{{- $kind := splitn "." 2 . }}
# Kueue releases quota only when the job's status is inactive, and stops updating it once the mirror is deleted.
- apiGroups: [{{ quote $kind._1 }}]
  resources: [{{ $kind._0 }}]
  verbs: [get]
- apiGroups: [{{ quote $kind._1 }}]
  resources: [{{ $kind._0 }}/status]
  verbs: [patch]
{{- end }}
{{- end }}

{{- define "mkgc.rules.events" }}
# Reports deletions to the job's owner. An orphan's Event refers to its MultiKueueCluster, so it is in `default`.
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}
