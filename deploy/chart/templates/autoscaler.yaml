{{- if .Values.autoscaling.enabled }}
{{- if hasKey .Values.autoscaling "queueSize" }}
{{- fail "autoscaling.queueSize is not a setting. Set autoscaling.openRequests, which counts running requests too" }}
{{- end }}
{{- $flag := regexFind "--max-concurrent-requests[= ][0-9]+" (join " " .Values.args) }}
{{- $limit := regexFind "[0-9]+" $flag | default "128" | atoi }}
{{- /* The gauge stops at --max-concurrent-requests, and Kubernetes ignores a value within 10% of the target. */}}
{{- if le (float64 $limit) (mulf .Values.autoscaling.openRequests 1.1) }}
{{- fail (printf "A pod refuses work at %d open requests, so none would ever be added. Lower autoscaling.openRequests (%v), or raise --max-concurrent-requests in args" $limit .Values.autoscaling.openRequests) }}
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
