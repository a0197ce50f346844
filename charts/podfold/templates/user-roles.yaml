{{- if .Values.rbac.aggregate }}
{{- $read := list "get" "list" "watch" }}
{{- $write := list "create" "update" "patch" "delete" "deletecollection" }}
{{- range $role, $verbs := dict "view" $read "edit" (concat $read $write) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "podfold.name" $ }}-{{ $role }}
  labels:
    {{- include "podfold.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [podfold.dev], resources: [mapreducejobs, cronmapreducejobs], verbs: {{ toJson $verbs }}}
{{- end }}
{{- end }}
