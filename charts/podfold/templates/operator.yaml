apiVersion: v1
kind: ConfigMap
metadata: {{- include "podfold.metadata" . | nindent 2 }}
data:
  config.yaml: | {{- include "podfold.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "podfold.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "podfold.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "podfold.labels" . | fromYaml) .Values.podLabels | toJson }}
      # The operator reads its configuration only at startup, so a change must trigger a rollout.
      annotations: {{ merge (dict "checksum/config" (include "podfold.config" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "podfold.name" . }}
      {{- include "podfold.placement" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "podfold.selector" . | nindent 14 }}
      containers:
        - name: operator
          {{- include "podfold.container" . | nindent 10 }}
          command: [python, -m, podfold_operator]
          env:
            - {name: PODFOLD_CONFIG, value: /etc/podfold/config.yaml}
            - name: PODFOLD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: {{ include "podfold.port" . }}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/podfold, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "podfold.name" . }}}
