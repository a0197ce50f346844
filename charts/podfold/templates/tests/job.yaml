{{- /*
The chart has no object store configured, so the test job's input does not exist. Only its coordinator can detect
that, so the expected error proves that the operator is the leader, can create pods, and can reach them.
*/}}
{{- $name := printf "%s-test" (include "podfold.name" .) }}
{{- $namespace := .Values.test.namespace | default (first .Values.namespaces) | default .Release.Namespace }}
{{- $input := "memory://podfold-test/no-such-input" }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $metadata := dict "name" $name "namespace" $namespace "annotations" $hook }}
apiVersion: podfold.dev/v1
kind: MapReduceJob
metadata: {{ toJson $metadata }}
spec:
  code:
    inline: |
      def mapper(offset, line):
          yield line, 1
  input: {paths: [{{ quote $input }}]}
  output: {path: "memory://podfold-test/output"}
  mappers: {replicas: 1}
  reducers: {replicas: 0}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $metadata }}
rules:
  - {apiGroups: [podfold.dev], resources: [mapreducejobs], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}
---
apiVersion: v1
kind: Pod
metadata: {{ mergeOverwrite (deepCopy $metadata) (dict "annotations" (dict "helm.sh/hook-weight" "1")) | toJson }}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  {{- include "podfold.placement" . | nindent 2 }}
  containers:
    - name: test
      {{- include "podfold.container" . | nindent 6 }}
      command: {{ list "python" "-c" (.Files.Get "files/await_refusal.py") $namespace $name $input | toJson }}
      resources: {{ toJson .Values.resources }}
