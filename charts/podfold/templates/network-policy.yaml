{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "podfold.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "podfold.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ include "podfold.port" . }}}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
{{- range .Values.networkPolicy.namespaces | default .Values.namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "podfold.name" $ }}-jobs
  namespace: {{ quote . }}
  labels: {{- include "podfold.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: podfold.dev/role, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7410}] # The coordinator.
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{- include "podfold.selector" $ | nindent 14 }}
    - ports: [{port: 7411}] # Workers.
      from:
        - podSelector:
            matchExpressions: [{key: podfold.dev/role, operator: Exists}]
{{- end }}
{{- end }}
