{{- $volume := include "meitner.usesVolume" . }}
{{- $sharedVolume := and $volume (eq .Values.persistence.accessMode "ReadWriteMany") }}
{{- if and (gt (int .Values.replicas) 1) (not .Values.archives.s3.url) (not $sharedVolume) }}
{{- fail "several replicas must share their archives: set archives.s3.url, or persistence.accessMode=ReadWriteMany with persistence.enabled=true" }}
{{- end }}
{{- range $name, $value := .Values.defaultLimits }}
{{- if and (has (trimPrefix "meitner/" $name) (list "max-memory" "max-cpu")) (ne (toString $value) "unlimited") }}
{{- fail (printf "defaultLimits: %s does not apply on a cluster; give each tenant's namespace a ResourceQuota" $name) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "meitner.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "meitner.labels" . | nindent 8 }}
        # Fission's CLI uploads through a port-forward to a pod with this label.
        application: fission-storage
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: meitner
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- if .Values.affinity }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      {{- else if and $volume (not $sharedVolume) }}
      # The volume attaches to one node, so the next pod must start beside the one it replaces.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "meitner.selector" . | nindent 18 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: meitner
          image: {{ include "meitner.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/meitner, serve, --kubernetes]
          args:
            - --listen=0.0.0.0:8888
            - --api-listen=0.0.0.0:8443
            - --admin-listen=0.0.0.0:8080
            - --data-dir=/data
            - --watch-scope={{ .Values.watchScope }}
            - --removal-strategy={{ .Values.removalStrategy }}
            - {{ printf "--domain=%s" .Values.domain | quote }}
            - {{ printf "--agent-image=%s:%s" .Values.agentImage.repository (.Values.agentImage.tag | default .Chart.AppVersion) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.tenants }}
            - --tenant={{ . }}
            {{- else }}
            # Without the flag, `default` would be a tenant.
            - --tenant=
            {{- end }}
            - --roles={{ join "," .Values.roles }}
            {{- if not .Values.sharedRoutes }}
            - --no-shared-routes
            {{- end }}
            {{- if .Values.useEncodedPath }}
            - --use-encoded-path
            {{- end }}
            {{- if .Values.allowMetadata }}
            - --allow-metadata
            {{- end }}
            {{- with .Values.containerMemoryLimit }}
            - {{ printf "--container-memory-limit=%s" . | quote }}
            {{- end }}
            {{- range .Values.trustedProxies }}
            - {{ printf "--trusted-proxies=%s" . | quote }}
            {{- end }}
            {{- with .Values.archives.s3.url }}
            - {{ printf "--archive-store=%s" . | quote }}
            {{- end }}
            {{- range $name, $value := .Values.defaultLimits }}
            - {{ printf "--default-limit=%s=%v" $name (kindIs "string" $value | ternary $value (int64 $value)) | quote }}
            {{- end }}
            {{- with .Values.gatewayParent }}
            - {{ printf "--gateway-parent=%s" . | quote }}
            {{- end }}
            {{- range .Values.allowedRouteAnnotations }}
            - {{ printf "--allow-route-annotation=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- with $secret := .Values.authentication.existingSecret }}
            {{- range list "AUTH_USERNAME" "AUTH_PASSWORD" "JWT_SIGNING_KEY" }}
            - name: {{ . }}
              valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}}
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.archives.s3.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8888}
            - {name: control, containerPort: 8443}
            - {name: admin, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests keep coming until every node has dropped the pod from the Service.
            preStop:
              sleep: {seconds: 5}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: data
          {{- if $volume }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default "meitner" | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: meitner
  namespace: {{ .Release.Namespace }}
  labels: {{- include "meitner.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "meitner.selector" . | nindent 6 }}
