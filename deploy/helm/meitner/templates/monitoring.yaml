{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
# Its tokens may read every tenant's metrics, and nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meitner-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: meitner-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: meitner-metrics
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (include "meitner.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "meitner.selector" . | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ $monitoring.serviceMonitor.interval | quote }}
      authorization:
        credentials: {name: meitner-metrics, key: token}
{{- end }}
{{- if $monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (include "meitner.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: meitner-dashboard
  namespace: {{ $monitoring.dashboard.namespace | default .Release.Namespace }}
  labels:
    {{- include "meitner.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  meitner.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
