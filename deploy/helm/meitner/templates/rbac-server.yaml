# What the server may do. docs/kubernetes.md gives the reason for each rule.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.serviceAccountAnnotations | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meitner
  labels: {{- include "meitner.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [fission.io]
    resources: [fissiontenants]
    verbs: [get, list, watch]
  - apiGroups: [fission.io]
    resources: [fissiontenants/status]
    verbs: [get, patch, update]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [list]
  # Names restrict `create` too, because the server creates by server-side apply.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [meitner-tenant]
    verbs: [list, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [meitner-tenant]
    verbs: [bind]
  {{- if eq .Values.watchScope "cluster" }}
  - apiGroups: [fission.io]
    resources: {{ include "meitner.kinds" . }}
    verbs: [get, list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: meitner
  labels: {{- include "meitner.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: meitner}
subjects:
  - {kind: ServiceAccount, name: meitner, namespace: {{ .Release.Namespace }}}
---
# The server binds this in a namespace for as long as it is a tenant.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meitner-tenant
  labels: {{- include "meitner.labels" . | nindent 4 }}
rules:
  - apiGroups: [fission.io]
    resources: {{ include "meitner.kinds" . }}
    verbs: [get, list, watch]
  - apiGroups: [fission.io]
    resources: [canaryconfigs, httptriggers, packages]
    verbs: [patch, update]
  - apiGroups: [fission.io]
    resources:
      {{- range include "meitner.kinds" . | fromYamlArray }}
      - {{ . }}/status
      {{- end }}
    verbs: [get, patch, update]
  - apiGroups: [""]
    resources: [secrets, configmaps, replicationcontrollers]
    verbs: [get, list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [get, list, watch, create, patch, delete, deletecollection]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete, deletecollection]
  - apiGroups: [apps]
    resources: [deployments/scale]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [deletecollection]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [create, patch, delete, deletecollection]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [meitner-agent]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [meitner-cli]
    verbs: [create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames: [meitner]
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [meitner-ca, fission-internal-auth]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses]
    verbs: [list, create, patch, delete, deletecollection]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [list, create, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: meitner}
subjects:
  - {kind: ServiceAccount, name: meitner, namespace: {{ .Release.Namespace }}}
