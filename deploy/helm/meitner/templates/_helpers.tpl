{{/* Objects have fixed names, because the server and the CLIs look for them: one release per cluster. */}}

{{/* Tenants' NetworkPolicies admit pods with this label. */}}
{{- define "meitner.selector" -}}
app.kubernetes.io/name: meitner
{{- end }}

{{- define "meitner.labels" -}}
{{ include "meitner.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "meitner.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{- define "meitner.usesVolume" -}}
{{ if and .Values.persistence.enabled (not .Values.archives.s3.url) }}true{{ end }}
{{- end }}

{{- define "meitner.kinds" -}}
[canaryconfigs, environments, functions, httptriggers, kuberneteswatchtriggers, messagequeuetriggers, packages, timetriggers]
{{- end }}
