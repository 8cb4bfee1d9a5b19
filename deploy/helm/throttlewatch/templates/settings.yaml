apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels:
    app.kubernetes.io/name: throttlewatch
    app.kubernetes.io/instance: {{ .Release.Name }}
data:
  throttlewatch.yaml: {{ merge (dict "rules" "rules.yaml") .Values.settings | toYaml | quote }}
  rules.yaml: {{ dict "rules" .Values.rules | toYaml | quote }}
{{- if .Values.gates }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-gates
  labels:
    app.kubernetes.io/name: throttlewatch
    app.kubernetes.io/instance: {{ .Release.Name }}
data:
  {{- range $service, $file := .Values.gates }}
  gate-{{ $service }}.yaml: {{ kindIs "string" $file | ternary $file (toYaml $file) | quote }}
  {{- end }}
{{- end }}
