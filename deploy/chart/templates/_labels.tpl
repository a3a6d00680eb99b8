{{- define "labels" -}}
app.kubernetes.io/name: text-gen
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
