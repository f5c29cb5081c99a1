# A valid spec of each kind. Each case is [path in the spec, value, who refuses it, field blamed if another].
Environment:
  spec: {version: 3, runtime: {image: python-env}}
  cases:
    - [poolsize, null, nobody]
    - [later, {a: 1}, nobody]
    - [resources.limits, {cpu: 1, memory: 64Mi}, nobody]
    - [runtime.container.securityContext, {privileged: false, capabilities: {add: [NET_BIND_SERVICE]}}, nobody]
    - [runtime.podspec, {hostPID: false, serviceAccountName: ""}, nobody]
    - [version, 4, schema]
    - [version, null, schema]
    - [version, "3", schema]
    - [poolsize, -1, schema]
    - [allowedFunctionsPerContainer, many, schema]
    - [resources.limits.memory, 64MB, schema]
    - [runtime.podspec.hostNetwork, true, schema]
    - [builder.podspec.serviceAccountName, admin, schema]
    - [runtime.container.securityContext.privileged, true, schema]
    - [builder.container.securityContext.capabilities.add, [SYS_ADMIN], schema]
    - [runtime.image, "", validate]
    - [runtime.podspec.volumes, [{hostPath: {path: /}}], validate, "runtime.podspec.volumes[0].hostPath"]
    - [runtime.podspec.volumes, [{nfs: {server: store, path: /}}], validate, "runtime.podspec.volumes[0].nfs"]
    - [runtime.podspec.containers, [{name: b, image: python-env}], validate, "runtime.podspec.containers[0].name"]
    - - builder.podspec.initContainers
      - [{securityContext: {allowPrivilegeEscalation: true}}]
      - validate
      - builder.podspec.initContainers[0].securityContext.allowPrivilegeEscalation
Package:
  spec: {environment: {namespace: "", name: python}, source: {url: "http://example.com/a.zip"}}
  cases:
    - [deployment, {type: literal, literal: aGk=, checksum: {}}, nobody]
    - [deployment.literal, "", nobody]
    - [deployment.literal, "not base64!", schema]
    - [environment.name, Python, schema]
    - [source.checksum.sum, abc, schema, source.checksum.type]
    - [deployment, {url: b, oci: {image: a}}, schema, deployment.oci]
    - [source, {oci: {image: a}}, validate, source.oci]
    - [deployment.oci, {image: a, digest: md5}, schema, deployment.oci.digest]
    - [deployment.oci, {image: a, subPath: ../b}, validate, deployment.oci.subPath]
    - [source.literal, aGk=, validate]
    - [environment.namespace, other, validate]
Function:
  spec:
    environment: {namespace: default, name: python}
    package: {packageref: {name: code}}
    InvokeStrategy: {}
  cases:
    - [secrets, [{namespace: "", name: a}], nobody]
    - [streaming, {}, nobody]
    - [idletimeout, 0, nobody]
    - [functionTimeout, -1, schema]
    - [idletimeout, -1, schema]
    - [concurrency, -1, schema]
    - [requestsPerPod, -1, schema]
    - [retainPods, -1, schema]
    - [InvokeStrategy.ExecutionStrategy.MaxScale, -1, schema]
    - [InvokeStrategy.ExecutionStrategy.TargetCPUPercent, -1, schema]
    - [InvokeStrategy.ExecutionStrategy.SpecializationTimeout, -1, schema]
    - [InvokeStrategy.ExecutionStrategy, {MinScale: 0, MaxScale: 0}, nobody]
    - [InvokeStrategy.ExecutionStrategy, {ExecutorType: newdeploy, MaxScale: 1}, nobody]
    - [InvokeStrategy.ExecutionStrategy.ExecutorType, pool, schema]
    - [InvokeStrategy.ExecutionStrategy.ExecutorType, newdeploy, schema, InvokeStrategy.ExecutionStrategy.MaxScale]
    - [InvokeStrategy.ExecutionStrategy, {ExecutorType: container, MaxScale: 1}, schema, podspec]
    - - InvokeStrategy.ExecutionStrategy
      - {ExecutorType: newdeploy, MaxScale: 1, MinScale: -1}
      - schema
      - InvokeStrategy.ExecutionStrategy.MinScale
    - - InvokeStrategy.ExecutionStrategy
      - {ExecutorType: newdeploy, MaxScale: 1, TargetCPUPercent: 101}
      - schema
      - InvokeStrategy.ExecutionStrategy.TargetCPUPercent
    - [secrets, [{namespace: "", name: a}, {namespace: "", name: a}], schema, "secrets[1]"]
    - [configmaps, [{namespace: other, name: a}], validate, "configmaps[0].namespace"]
    - [package.packageref.namespace, other, validate]
    - [package.packageref.name, null, validate]
    - [streaming, {idleTimeoutSeconds: 9, maxDurationSeconds: 5}, validate, streaming.maxDurationSeconds]
HTTPTrigger:
  spec: {functionref: {type: name, name: hello, functionweights: null}, prefix: /a, methods: [GET]}
  cases:
    - [ingressconfig.host, "*.example.com", nobody]
    - [relativeurl, "/a..b/{id:[0-9]+}", nobody]
    - [corsConfig, {allowOrigins: ["https://example.com:8443", "*"], maxAge: 10m}, nobody]
    - [prefix, "", schema, relativeurl]
    - [prefix, /, nobody]
    - [relativeurl, /, schema]
    - [prefix, /a/.., schema]
    - [relativeurl, hello, schema]
    - [relativeurl, /_version, schema]
    - [relativeurl, /fission-function/a, schema]
    - [methods, [get], schema, "methods[0]"]
    - [methods, [GET, GET], schema, "methods[1]"]
    - [host, "example.com:80", schema]
    - [functionref.name, "", schema]
    - [routeConfig, {provider: gateway}, schema, routeConfig.gateway]
    - [routeConfig, {provider: gateway, tls: a, gateway: {parentRefs: [{name: a}]}}, schema, routeConfig.tls]
    - [corsConfig, {allowOrigins: ["*"], allowCredentials: true}, schema, corsConfig.allowCredentials]
    - [corsConfig.allowOrigins, ["https://example.com/"], validate, "corsConfig.allowOrigins[0]"]
    - [corsConfig.maxAge, 1d, validate]
    - [corsConfig.maxAge, -1m, schema]
    - [functionref.functionweights.a, -1, schema]
    - [functionref.type, function-weights, validate, functionref.functionweights]
TimeTrigger:
  spec: {cron: "@hourly", functionref: {type: name, name: hello}}
  cases:
    - [cron, null, schema]
KubernetesWatchTrigger:
  spec: {namespace: default, type: Pod, functionref: {type: name, name: hello}}
  cases:
    - [labelselector, {app.kubernetes.io/name: web}, nobody]
    - [type, node, schema]
    - [labelselector, {app: "a,b=c"}, validate]
    - [namespace, other, validate]
MessageQueueTrigger:
  spec: {topic: jobs, messageQueueType: kafka, functionref: {type: name, name: hello}}
  cases:
    - [messageQueueType, nats-streaming, validate]
    - [maxRetries, -1, schema]
    - [pollingInterval, -1, schema]
    - [cooldownPeriod, -1, schema]
    - [minReplicaCount, -1, schema]
    - [maxReplicaCount, -1, schema]
CanaryConfig:
  spec: {trigger: a, newfunction: b, oldfunction: c, weightincrement: 20, duration: 2m}
  cases:
    - [duration, 0s, validate]
    - [weightincrement, 0, validate]
    - [weightincrement, -1, schema]
    - [failurethreshold, -1, schema]
    - [duration, -2m, schema]
FissionTenant:
  spec: {namespace: team}
  cases:
    - [namespace, Team, schema]
