# The image of the operator, and the default image of jobs.
image:
  repository: podfold
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
# For the operator's pod. For job pods, set jobDefaults.template.spec.imagePullSecrets.
imagePullSecrets: []

# The namespaces to watch. Empty: all. With a list, the operator has RBAC permissions only in those.
namespaces: []

# A partial job spec. Each job's spec is merged over it.
jobDefaults: {}

# The service accounts that jobs may use, as NAME or NAMESPACE/NAME. Empty: any but the operator's.
allowedServiceAccounts: []

# One replica is elected leader, and the others are standbys.
replicas: 1
logLevel: info
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

crds:
  # Disable for a second release in one cluster. Uninstalling never removes the CRDs.
  install: true

rbac:
  # Extend the built-in admin, edit and view roles to podfold's resources.
  aggregate: true

# Needs the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Allows ingress to job pods only from the operator and other job pods, and to the operator only for metrics.
networkPolicy:
  enabled: false
  # The namespaces whose job pods get the policy. Default: `namespaces`.
  namespaces: []
  # NetworkPolicy peers that may scrape the operator. Empty: any.
  metricsFrom: []

test:
  # The namespace of the `helm test` job. Default: the first of `namespaces`, else the release's.
  namespace: ""
