apiVersion: v1
kind: Service
metadata: {{- include "podfold.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "podfold.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ include "podfold.port" . }}}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "podfold.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "podfold.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "podfold.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
