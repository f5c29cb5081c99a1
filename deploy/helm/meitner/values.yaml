image:
  repository: meitner/meitner
  # Empty: the chart's appVersion.
  tag: ""
  # Also for the agent, and for environments that name no policy.
  pullPolicy: IfNotPresent
agentImage:
  repository: meitner/agent
  tag: ""
# For Meitner's own pods. Function pods use their Environment's pull secret.
imagePullSecrets: []

# More than one needs archives.s3, or a ReadWriteMany volume.
replicas: 1

# cluster: one watch per kind. namespace: watches per tenant, and no cluster-wide read of tenants' objects.
watchScope: cluster
# dispatch-remove: removing a tenant stops its functions. track-only: they run until the namespace is deleted.
removalStrategy: dispatch-remove
# Namespaces that are tenants without a label.
tenants: [default]
# Limits of tenants that set none, such as {max-instances: 50}.
defaultLimits: {}
# The memory limit of tenants' containers that set none. `unlimited` leaves it to a LimitRange.
containerMemoryLimit: 1Gi
# Whether tenants' pods may reach link-local and metadata addresses. Pods that get cloud roles there need it.
allowMetadata: false
# router: answer calls. controller: compete for the Lease, whose holder provisions, builds and fires triggers.
roles: [router, controller]

# Each tenant is also served at <tenant>.<domain>.
domain: localhost
# Whether triggers without a host share one table.
sharedRoutes: true
useEncodedPath: false
# The addresses or CIDRs whose Forwarded and X-Forwarded-* headers count, such as an ingress controller's.
trustedProxies: []
# The Gateway, as NAME or NAMESPACE/NAME, of HTTPRoutes whose trigger names none.
gatewayParent: ""
# Annotation keys that triggers may put on an Ingress or HTTPRoute, besides the harmless ones built in.
allowedRouteAnnotations: []

router:
  type: ClusterIP
  nodePort: null
  annotations: {}

authentication:
  # A Secret with the keys AUTH_USERNAME, AUTH_PASSWORD and JWT_SIGNING_KEY. Callers then need a token.
  existingSecret: ""

archives:
  s3:
    # s3://bucket/prefix. No volume is claimed when this is set.
    url: ""
    # A Secret of AWS_* variables, such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT.
    existingSecret: ""

persistence:
  # false: uploaded and built archives are lost with the pod.
  enabled: true
  size: 8Gi
  storageClass: ""
  accessMode: ReadWriteOnce
  existingClaim: ""

monitoring:
  # The first two need the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 30s
  rules:
    enabled: false
  # What your Prometheus selects them by, such as {release: kube-prometheus-stack}.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # Empty: the release's namespace.
    namespace: ""

resources:
  requests:
    cpu: 50m
    memory: 64Mi
serviceAccountAnnotations: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraArgs: []
extraEnv: []
