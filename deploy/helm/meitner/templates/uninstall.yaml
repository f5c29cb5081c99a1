{{- define "meitner.uninstallHook" -}}
name: meitner-uninstall
namespace: {{ .Release.Namespace }}
labels: {{- include "meitner.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
# Tenants' pods are no part of the release. This Job removes them, while the server's rights still exist.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "meitner.uninstallHook" . | nindent 2 }}
    helm.sh/hook-weight: "-2"
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [meitner]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "meitner.uninstallHook" . | nindent 2 }}
    helm.sh/hook-weight: "-1"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: meitner-uninstall}
subjects:
  - {kind: ServiceAccount, name: meitner, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "meitner.uninstallHook" . | nindent 2 }}
spec:
  backoffLimit: 3
  # Under Helm's timeout. Else a pod that starts late would stop a later install.
  activeDeadlineSeconds: 280
  template:
    metadata:
      # Not the server's labels, which its Services and tenants' NetworkPolicies select.
      labels:
        app.kubernetes.io/name: meitner-uninstall
        # A proxy beside it would never end.
        sidecar.istio.io/inject: "false"
      annotations:
        linkerd.io/inject: disabled
    spec:
      serviceAccountName: meitner
      restartPolicy: Never
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: uninstall
          image: {{ include "meitner.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/meitner, __uninstall, {{ quote .Release.Namespace }}]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
