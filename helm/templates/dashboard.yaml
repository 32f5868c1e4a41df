{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
{{- $job := include "mkgc.job" $ }}
{{- $uid := print "mkgc-" (include "mkgc.rolePrefix" $ | sha256sum | trunc 8) }}
{{- /* Grafana stores all releases' dashboards together, so each needs a unique file name, uid and title. */}}
{{- $dashboard := $.Files.Get "dashboard.json" | fromJson }}
{{- $_ := set $dashboard "uid" $uid }}
{{- $_ := set $dashboard "title" (printf "mkgc (%s/%s)" $.Release.Namespace $.Release.Name) }}
{{- range $dashboard.templating.list }}
{{- if eq .name "job" }}
{{- $_ := set . "current" (dict "text" $job "value" $job) }}
{{- end }}
{{- end }}
{{- $overrides := dict "name" (print (include "mkgc.name" $) ".dashboard") "labels" .labels "annotations" (.annotations | default dict) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- merge (deepCopy $overrides) (include "mkgc.metadata" $ | fromYaml) | toYaml | nindent 2 }}
data:
  {{ $uid }}.json: |
    {{- toPrettyJson $dashboard | nindent 4 }}
{{- end }}
{{- end }}
