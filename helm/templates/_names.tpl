{{/* At most 52 characters, or the StatefulSet's revision label is too long and no pod starts. */}}
{{- define "mkgc.name" -}}
{{- $name := eq .Release.Name "mkgc" | ternary "mkgc" (print "mkgc-" .Release.Name) -}}
{{- if .Values.fullnameOverride -}}
{{- .Values.fullnameOverride -}}
{{- else if or (gt (len $name) 52) (contains "." $name) -}}
{{- $name | replace "." "-" | trunc 43 }}-{{ sha256sum .Release.Name | trunc 8 -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* Some roles are outside the release's namespace. Namespace and release names have no colon, so these are unique. */}}
{{- define "mkgc.rolePrefix" -}}
mkgc:{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end -}}

{{- define "mkgc.serviceAccount" -}}
{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) -}}
{{- fail "serviceAccount.create is false, so the pods would have no ServiceAccount. Set serviceAccount.name." -}}
{{- end -}}
{{- .Values.serviceAccount.name | default (include "mkgc.name" .) -}}
{{- end -}}

{{- define "mkgc.job" -}}
{{- .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace (include "mkgc.name" .)) -}}
{{- end -}}

{{- define "mkgc.selector" -}}
app.kubernetes.io/name: mkgc
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "mkgc.standardLabels" -}}
{{ include "mkgc.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 }}
{{- end -}}

{{- define "mkgc.labels" -}}
{{- merge (include "mkgc.standardLabels" . | fromYaml) (.Values.commonLabels | default dict) | toYaml -}}
{{- end -}}

{{- define "mkgc.metadata" -}}
name: {{ include "mkgc.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "mkgc.labels" . | nindent 2 }}
{{- end -}}
