{{- if .Values.autoscaling.enabled }}
{{- if hasKey .Values.autoscaling "queueSize" }}
{{- fail "autoscaling.queueSize is not a setting. Set autoscaling.openRequests, which counts running requests too" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name | quote }}}
  minReplicas: {{ .Values.autoscaling.minPods }}
  maxReplicas: {{ .Values.autoscaling.maxPods }}
  metrics:
    - type: Pods
      pods:
        metric: {name: tgi_open_requests}
        target: {type: AverageValue, averageValue: {{ .Values.autoscaling.openRequests | quote }}}
  behavior:
    # A new pod takes minutes to load, so a short lull must not remove one.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
