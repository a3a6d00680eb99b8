{{- /* How long a stopping pod still takes requests, while the news reaches the proxies. */ -}}
{{- $lingerSeconds := 5 -}}
{{- $surge := .Values.surge -}}
{{- if kindIs "invalid" $surge -}}
{{- /* Any device, such as a slice of a GPU, has a resource whose name has a domain. */ -}}
{{- $limits := dig "limits" dict (.Values.resources | default dict) | keys | join " " -}}
{{- $surge = not (or (gt (int .Values.gpus) 0) (contains "/" $limits)) -}}
{{- else if not (kindIs "bool" $surge) -}}
{{- fail "surge must be true or false, without quotes" -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.pods }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds .Values.drainSeconds 600 }}
  strategy:
    type: RollingUpdate
    {{- if $surge }}
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
    {{- else }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- end }}
  selector:
    matchLabels: {{- include "labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "labels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      # A Service named "model" or "aip-http" would otherwise set variables that the launcher reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds $lingerSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: text-gen
          image: {{ required "Set image to the text-gen image in your registry" .Values.image | quote }}
          args:
            - {{ printf "--model-id=%s" (required "Set model to a Hub id or a folder" .Values.model) | quote }}
            - --port=8080
            - --graceful-termination-timeout={{ .Values.drainSeconds }}
            {{- range .Values.args }}
            - {{ . | quote }}
            {{- end }}
          {{- with .Values.secret }}
          envFrom:
            - secretRef: {name: {{ . | quote }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          {{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) dict (gt (int .Values.gpus) 0) }}
          resources: {{ merge $gpus .Values.resources | toJson }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: {{ $lingerSeconds }}}
          # The launcher's last lines say why it exited.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: temporary, mountPath: /tmp}
      volumes:
        - name: cache
          {{- with .Values.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ . | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}
        - name: temporary
          emptyDir: {}
