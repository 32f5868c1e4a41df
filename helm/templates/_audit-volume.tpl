{{- define "mkgc.toMebibytes" -}}
{{- mul (regexFind "[0-9]+" . | atoi) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) -}}
{{- end -}}

{{/* A full volume stops all deletions, so the log's size limit scales with the volume: 900Mi per 1Gi. */}}
{{- define "mkgc.auditMaxSize" -}}
{{- div (mul (include "mkgc.toMebibytes" . | atoi) 900) 1024 }}Mi
{{- end -}}

{{/*
volumeClaimTemplates is immutable. The API server would reject the StatefulSet only after Helm had updated the
ConfigMap, and a restarted container would then read settings for a volume that it does not have.
*/}}
{{- define "mkgc.validateAuditVolume" -}}
{{- $name := include "mkgc.name" . -}}
{{- with and .Release.IsUpgrade (lookup "apps/v1" "StatefulSet" .Release.Namespace $name) -}}
  {{- $installed := list -}}
  {{- range .spec.volumeClaimTemplates -}}
    {{- $installed = list (include "mkgc.toMebibytes" .spec.resources.requests.storage) (.spec.storageClassName | default "") -}}
  {{- end -}}
  {{- $desired := list -}}
  {{- if $.Values.auditVolume.enabled -}}
    {{- $desired = list (include "mkgc.toMebibytes" $.Values.auditVolume.size) ($.Values.auditVolume.storageClassName | default "") -}}
  {{- end -}}
  {{- if not (deepEqual $installed $desired) -}}
    {{- fail (printf "auditVolume differs from the installed StatefulSet, whose volume claim template is immutable. Run `kubectl -n %s delete statefulset %s --cascade=foreground`, which retains the volumes, and repeat the upgrade." $.Release.Namespace $name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
