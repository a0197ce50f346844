{{- /* Truncated so that the name plus a suffix fits in a label's 63 characters. */}}
{{- define "podfold.name" -}}
{{ contains "podfold" .Release.Name | ternary .Release.Name (printf "%s-podfold" .Release.Name) | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "podfold.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "podfold.selector" -}}
app.kubernetes.io/name: podfold
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "podfold.labels" -}}
{{ include "podfold.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- /* The metadata of an object named after the release, in the release's namespace. */}}
{{- define "podfold.metadata" -}}
name: {{ include "podfold.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "podfold.labels" . | nindent 2 }}
{{- end }}

{{- define "podfold.config" -}}
image: {{ include "podfold.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
namespaces: {{ toJson .Values.namespaces }}
jobDefaults: {{ toJson .Values.jobDefaults }}
allowedServiceAccounts: {{ toJson .Values.allowedServiceAccounts }}
serviceAccount: {{ include "podfold.name" . }}
keySecret: {{ include "podfold.name" . }}-key
lease: {{ include "podfold.name" . }}
port: {{ include "podfold.port" . }}
logLevel: {{ .Values.logLevel }}
{{- end }}

{{- define "podfold.port" }}8080{{ end }}

{{- /* The container fields for the image and the `restricted` Pod Security profile. */}}
{{- define "podfold.container" -}}
image: {{ include "podfold.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "podfold.placement" -}}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
