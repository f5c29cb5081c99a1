apiVersion: v1
kind: Service
metadata:
  name: router
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "meitner.labels" . | nindent 4 }}
    application: fission-router
  annotations: {{- toYaml .Values.router.annotations | nindent 4 }}
spec:
  type: {{ .Values.router.type }}
  selector: {{- include "meitner.selector" . | nindent 4 }}
  ports:
    - name: http
      port: 80
      targetPort: 8888
      {{- with .Values.router.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
spec:
  selector: {{- include "meitner.selector" . | nindent 4 }}
  ports:
    - {name: control, port: 8443, targetPort: 8443}
    - {name: admin, port: 8080, targetPort: 8080}
---
# Fission's CLI finds this by its label, and needs a numeric target port.
apiVersion: v1
kind: Service
metadata:
  name: storagesvc
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "meitner.labels" . | nindent 4 }}
    application: fission-storage
spec:
  selector: {{- include "meitner.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: 8888}
