{{- include "mkgc.validateAuditVolume" . -}}

{{- $securityContext := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- if not (or .Values.openshift (.Capabilities.APIVersions.Has "security.openshift.io/v1")) -}}
  {{- $_ := merge $securityContext (dict "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 "fsGroupChangePolicy" "OnRootMismatch") -}}
{{- end -}}
{{- range $key, $value := .Values.podSecurityContext -}}
  {{- $_ := set $securityContext $key $value -}}
  {{- if kindIs "invalid" $value }}{{ $_ = unset $securityContext $key }}{{ end -}}
{{- end -}}

{{- /* TLS keys pass through TMPDIR. /dev/shm is in memory and, unlike an emptyDir, does not block `kubectl drain`. */ -}}
{{- $env := dict "HOME" "/dev/shm" "TMPDIR" "/dev/shm" -}}
{{- range .Values.extraEnv -}}
  {{- if hasPrefix "MKGC_" (upper .name) -}}
    {{- fail (printf "extraEnv contains %s. Put it under `settings`, from which the roles are derived." .name) -}}
  {{- end -}}
  {{- $_ := unset $env .name -}}
{{- end -}}
{{- /* A variable and not a setting, since `mkgc audit --from-cluster` reads the port from the pod spec. */ -}}
{{- if .Values.auditVolume.enabled }}{{ $_ := set $env "MKGC_AUDIT_PORT" "8081" }}{{ end -}}

apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "mkgc.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "mkgc.name" . | quote }}
  # With OrderedReady, one unready replica would prevent the other from starting, and block the upgrade that fixes it.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "mkgc.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "mkgc.standardLabels" . | fromYaml) (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        # mkgc reads its settings once, so a change must restart it.
        checksum/settings: {{ include "mkgc.files" . | sha256sum | quote }}
        {{- merge (deepCopy (.Values.podAnnotations | default dict)) (dict "kubectl.kubernetes.io/default-container" "mkgc") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "mkgc.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      # The Service's variables, such as MKGC_PORT, would be read as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        {{- toYaml $securityContext | nindent 8 }}
      containers:
        - name: mkgc
          {{- with .Values.image }}
          {{- $version := .digest | empty | ternary (print ":" (.tag | default $.Chart.AppVersion)) (print "@" .digest) }}
          image: {{ print .repository $version | quote }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args: [run, --config, /etc/mkgc/settings/settings.yaml]
          env:
            {{- range $name, $value := $env }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # /healthz depends on neither Kueue nor a worker, so their outages cause no restart loop.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/mkgc/settings, readOnly: true}
            {{- if .Values.auditVolume.enabled }}
            - {name: audit, mountPath: /var/log/mkgc}
            {{- end }}
            {{- if .Values.workers.kubeconfigsSecret }}
            - {name: kubeconfigs, mountPath: /etc/mkgc/kubeconfigs, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: settings
          configMap:
            name: {{ include "mkgc.name" . | quote }}
        {{- with .Values.workers.kubeconfigsSecret }}
        - name: kubeconfigs
          secret: {secretName: {{ quote . }}, defaultMode: 288}  # 0440
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        # No zone constraint: the scheduler ignores every node that lacks one of the keys.
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "mkgc.selector" . | nindent 14 }}
        {{- end }}
      {{- range $key, $value := pick .Values "initContainers" "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
  {{- if .Values.auditVolume.enabled }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  volumeClaimTemplates:
    # No version label: this template is immutable.
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: audit
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.auditVolume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.auditVolume.size }}}
  {{- end }}
