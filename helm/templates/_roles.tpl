{{/*
Renders one role, and its bindings if it has subjects. Takes root, name, rules, subjects, and either
  namespace:  a Role in that namespace, or
  namespaces: a ClusterRole, bound in each namespace, or cluster-wide if the list is empty.
*/}}
{{- define "mkgc.role" }}
{{- $name := printf "%s:%s" (include "mkgc.rolePrefix" .root) .name }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ quote $name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "mkgc.labels" .root | nindent 4 }}
rules:
  {{- .rules | trim | nindent 2 }}
{{- if .subjects }}
{{- range .namespaces | default (list (.namespace | default "")) | uniq }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ empty . | ternary "ClusterRoleBinding" "RoleBinding" }}
metadata:
  name: {{ quote $name }}
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "mkgc.labels" $.root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }} }
subjects:
  {{- toYaml $.subjects | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
