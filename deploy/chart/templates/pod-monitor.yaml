{{- $enabled := .Values.podMonitor.enabled }}
{{- if not (kindIs "bool" $enabled) }}
{{- $enabled = and .Values.secret (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
{{- end }}
{{- if $enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "labels" . | nindent 4 }}
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ $name | quote }}: {{ $value | quote }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      {{- if and .Values.secret .Values.podMonitor.key }}
      authorization:
        credentials: {name: {{ .Values.secret | quote }}, key: {{ .Values.podMonitor.key | quote }}}
      {{- end }}
{{- end }}
