{{- if .Values.autoscaling.enabled }}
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
        metric: {name: tgi_queue_size}
        target: {type: AverageValue, averageValue: {{ .Values.autoscaling.queueSize | quote }}}
  behavior:
    # An empty queue only shows that there are enough pods, and a new one takes minutes to load.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
