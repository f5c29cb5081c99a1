# Whoever may make a token of this account is an operator to the control API. It has no rights in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meitner-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
# Everyone may reach the control API, which checks each caller itself.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meitner-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:meitner:control"]
    verbs: [get, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meitner-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: meitner-control}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meitner-user
  labels:
    {{- include "meitner.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [fission.io]
    resources: {{ include "meitner.kinds" . }}
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [fission.io]
    resources: [packages/status, canaryconfigs/status]
    verbs: [get, update, patch]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [meitner-cli]
    verbs: [create]
