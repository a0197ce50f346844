{{- $name := include "podfold.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "podfold.metadata" . | nindent 2 }}
---
# The operator's Lease and root key Secret. RBAC cannot restrict `create` by resourceNames.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "podfold.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-key], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "podfold.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}

{{- $kind := empty .Values.namespaces | ternary "ClusterRole" "Role" }}
{{- range $namespace := .Values.namespaces | default (list "") }}
---
# The permissions in the watched namespaces. They do not include reading Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}-jobs
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "podfold.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [podfold.dev], resources: [mapreducejobs], verbs: [list, watch, create, delete]}
  - {apiGroups: [podfold.dev], resources: [cronmapreducejobs], verbs: [list, watch]}
  - apiGroups: [podfold.dev]
    resources:
      - mapreducejobs/status
      - cronmapreducejobs/status
      # For blockOwnerDeletion in owner references. The operator sets no finalizer.
      - mapreducejobs/finalizers
      - cronmapreducejobs/finalizers
    verbs: [update]
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # Volume mount failures are reported only in Events.
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}-jobs
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "podfold.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}-jobs}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
