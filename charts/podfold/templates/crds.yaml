{{- /* Written by `make generate`. Do not edit. */}}
{{- if .Values.crds.install }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: mapreducejobs.podfold.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: podfold.dev
  scope: Namespaced
  names:
    kind: MapReduceJob
    plural: mapreducejobs
    singular: mapreducejob
    shortNames:
    - mrjob
    categories:
    - podfold
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: string
      jsonPath: .status.step
    - name: Maps
      type: string
      jsonPath: .status.maps
    - name: Reduces
      type: string
      jsonPath: .status.reduces
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A MapReduce job. The operator runs it once, and deletes its pods when it finishes.
        type: object
        required:
        - spec
        properties:
          spec:
            description: 'The job''s specification. Only these fields are mutable: suspend, backoffLimit, activeDeadlineSeconds,
              ttlSecondsAfterFinished, mappers.replicas, reducers.replicas.'
            type: object
            required:
            - code
            - input
            - output
            properties:
              code:
                description: The job's code. Set exactly one source.
                type: object
                properties:
                  inline:
                    description: The source code of the job file.
                    type: string
                  configMap:
                    description: A ConfigMap that contains the job's files.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: The ConfigMap's name. Each of its keys is a file in the working directory.
                        type: string
                        minLength: 1
                        maxLength: 253
                      key:
                        description: 'The job''s .py or .zip file. Default: job.py, or the only key.'
                        type: string
                        minLength: 1
                        maxLength: 253
                  url:
                    description: The URL of a .py or .zip file.
                    type: string
                    minLength: 1
                    maxLength: 4096
                    x-kubernetes-validations:
                    - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')
                      message: must be a URL such as s3://bucket/prefix/, because pods cannot see local paths
                  module:
                    description: A module that the image can import.
                    type: string
                    minLength: 1
                    maxLength: 253
                  streaming:
                    description: Commands in any language, as in Hadoop Streaming.
                    type: object
                    required:
                    - mapper
                    properties:
                      mapper:
                        description: The shell command that maps input lines.
                        type: string
                      combiner:
                        description: The shell command that combines a map task's sorted lines.
                        type: string
                      reducer:
                        description: 'The shell command that reduces sorted lines. Default: identity.'
                        type: string
                      options:
                        description: Hadoop Streaming's -D settings.
                        type: object
                        additionalProperties:
                          type: string
                x-kubernetes-validations:
                - rule: '[has(self.inline), has(self.configMap), has(self.url), has(self.module), has(self.streaming)].exists_one(present,
                    present)'
                  message: must set exactly one of inline, configMap, url, module, streaming
              input:
                description: The job's input.
                type: object
                required:
                - paths
                properties:
                  paths:
                    description: Input files, directories or glob patterns.
                    type: array
                    minItems: 1
                    maxItems: 5000
                    items:
                      type: string
                      minLength: 1
                      maxLength: 4096
                      x-kubernetes-validations:
                      - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')
                        message: must be a URL such as s3://bucket/prefix/, because pods cannot see local paths
                  format:
                    description: 'The input format. Default: inferred from each file''s extension, else text.'
                    type: string
                    enum:
                    - csv
                    - file
                    - jsonl
                    - parquet
                    - text
                  encoding:
                    description: 'The encoding of text, JSON Lines and CSV. Default: UTF-8.'
                    type: string
                    minLength: 1
                    maxLength: 253
                  delimiter:
                    description: 'The CSV delimiter. Default: a comma, or a tab in .tsv files.'
                    type: string
                    minLength: 1
                    maxLength: 253
                  splitSize:
                    description: 'The input size per map task, such as 64Mi. Default: derived from the total size.'
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self > 0 : self.matches(r''^([0-9]+(?:\.[0-9]+)?)(k|[KMGT]i?)?$'')
                        && self.matches(''[1-9]'')'
                      message: 'must be a size: bytes, or a number and a unit, such as 64Mi, 2Gi or 500M'
                  maxBadRecords:
                    description: 'The maximum number of bad records that the job may skip in total. Default: 0.'
                    type: integer
                    format: int64
                    minimum: 0
                  storage:
                    description: 'The store of the input. Default: spec.storage.'
                    type: object
                    properties:
                      endpoint:
                        description: 'The S3 server''s URL. Default: AWS_ENDPOINT_URL, else AWS.'
                        type: string
                        minLength: 1
                        maxLength: 4096
                      secretRef:
                        description: A Secret with this store's AWS_* variables.
                        type: object
                        required:
                        - name
                        properties:
                          name:
                            description: The Secret's name, in the job's namespace.
                            type: string
                            minLength: 1
                            maxLength: 253
                      caBundle:
                        description: PEM certificates to trust for this store.
                        type: string
                  quoting:
                    description: 'How CSV escapes a quote. Default: rfc4180.'
                    type: string
                    enum:
                    - backslash
                    - none
                    - rfc4180
                  columns:
                    description: The column names of CSV files without a header.
                    type: array
                    minItems: 1
                    items:
                      type: string
                  skipRows:
                    description: 'The number of rows above the header of each CSV file. Default: 0.'
                    type: integer
                    format: int64
                    minimum: 0
              output:
                description: The job's output.
                type: object
                required:
                - path
                properties:
                  path:
                    description: The output directory for the part files.
                    type: string
                    minLength: 1
                    maxLength: 4096
                    x-kubernetes-validations:
                    - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')
                      message: must be a URL such as s3://bucket/prefix/, because pods cannot see local paths
                  format:
                    description: 'The format of the part files. Default: text.'
                    type: string
                    enum:
                    - jsonl
                    - parquet
                    - text
                  compression:
                    description: The compression codec of the part files.
                    type: string
                    enum:
                    - gzip
                    - zstd
                  overwrite:
                    description: 'Replace an existing result when the new one is committed. Default: false.'
                    type: boolean
                  storage:
                    description: 'The store of the output. Default: spec.storage.'
                    type: object
                    properties:
                      endpoint:
                        description: 'The S3 server''s URL. Default: AWS_ENDPOINT_URL, else AWS.'
                        type: string
                        minLength: 1
                        maxLength: 4096
                      secretRef:
                        description: A Secret with this store's AWS_* variables.
                        type: object
                        required:
                        - name
                        properties:
                          name:
                            description: The Secret's name, in the job's namespace.
                            type: string
                            minLength: 1
                            maxLength: 253
                      caBundle:
                        description: PEM certificates to trust for this store.
                        type: string
              partitions:
                description: 'The number of reduce tasks and part files. Default: derived from the input size. 0
                  makes a Streaming job map-only.'
                type: integer
                format: int64
                minimum: 0
                maximum: 100000
              fileName:
                description: 'The file name of code.inline in tracebacks. Default: job.py.'
                type: string
                pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]{0,200}\.py$
              params:
                description: Parameters that the code reads from task.params.
                type: object
                additionalProperties:
                  type: string
              files:
                description: URLs of side files for the working directory; URL#NAME renames.
                type: array
                items:
                  type: string
                  minLength: 1
                  maxLength: 4096
                  x-kubernetes-validations:
                  - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:') || self.startsWith('/etc/podfold/files/')
                    message: must be a URL such as s3://bucket/prefix/, because pods cannot see local paths
                maxItems: 5000
              requirements:
                description: Python packages to install, once per pod.
                type: array
                items:
                  type: string
                  minLength: 1
                  maxLength: 4096
              env:
                description: Environment variables, as in a container.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
              envFrom:
                description: Secrets and ConfigMaps with environment variables, as in a container.
                type: array
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
              storage:
                description: 'The S3 store. Default: configured by the AWS_* environment variables.'
                type: object
                properties:
                  endpoint:
                    description: 'The S3 server''s URL. Default: AWS_ENDPOINT_URL, else AWS.'
                    type: string
                    minLength: 1
                    maxLength: 4096
                  secretRef:
                    description: A Secret with this store's AWS_* variables.
                    type: object
                    required:
                    - name
                    properties:
                      name:
                        description: The Secret's name, in the job's namespace.
                        type: string
                        minLength: 1
                        maxLength: 253
                  caBundle:
                    description: PEM certificates to trust for this store.
                    type: string
              profile:
                description: 'Profile the user code, for the report. Default: false.'
                type: boolean
              image:
                description: 'The image of the job''s pods. Default: the image configured in the operator.'
                type: string
                minLength: 1
                maxLength: 4096
              serviceAccountName:
                description: The pods' service account.
                type: string
                minLength: 1
                maxLength: 253
              template:
                description: A pod template for every role. The container's name is podfold.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              coordinator:
                description: The coordinator's pod.
                type: object
                properties:
                  resources:
                    description: The container's resource requests and limits.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  template:
                    description: A pod template, merged over spec.template.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              mappers:
                description: The mapper pods.
                type: object
                properties:
                  resources:
                    description: The container's resource requests and limits.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  template:
                    description: A pod template, merged over spec.template.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: The maximum number of concurrent pods. Can be changed while the job runs.
                    type: integer
                    format: int64
                    minimum: 0
                  scratch:
                    description: The size limit of each pod's emptyDir.
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self > 0 : self.matches(r''^([0-9]+(?:\.[0-9]+)?)(k|[KMGT]i?)?$'')
                        && self.matches(''[1-9]'')'
                      message: 'must be a size: bytes, or a number and a unit, such as 64Mi, 2Gi or 500M'
              reducers:
                description: The reducer pods.
                type: object
                properties:
                  resources:
                    description: The container's resource requests and limits.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  template:
                    description: A pod template, merged over spec.template.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: The maximum number of concurrent pods. Can be changed while the job runs.
                    type: integer
                    format: int64
                    minimum: 0
                  scratch:
                    description: The size limit of each pod's emptyDir.
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - rule: 'type(self) == int ? self > 0 : self.matches(r''^([0-9]+(?:\.[0-9]+)?)(k|[KMGT]i?)?$'')
                        && self.matches(''[1-9]'')'
                      message: 'must be a size: bytes, or a number and a unit, such as 64Mi, 2Gi or 500M'
              maxAttempts:
                description: 'The number of failed attempts of one task that fails the job. Default: 4.'
                type: integer
                format: int64
                minimum: 1
              taskTimeoutSeconds:
                description: 'The timeout for a task attempt that reports no progress. Default: 600.'
                type: integer
                format: int64
                minimum: 1
              speculation:
                description: 'Enable speculative execution of slow tasks. Default: true.'
                type: boolean
              pendingTimeoutSeconds:
                description: 'The timeout for a pod that cannot start. Waiting for capacity does not count. Default:
                  300.'
                type: integer
                format: int64
                minimum: 1
              suspend:
                description: 'Delete all pods, and retain the completed steps and reduce tasks. Default: false.'
                type: boolean
              backoffLimit:
                description: 'The maximum number of pod failures, not counting disruptions. Default: 6.'
                type: integer
                format: int64
                minimum: 0
              activeDeadlineSeconds:
                description: The maximum duration of the job.
                type: integer
                format: int64
                minimum: 1
              ttlSecondsAfterFinished:
                description: The delay after which a finished job is deleted.
                type: integer
                format: int64
                minimum: 0
            x-kubernetes-validations:
            - rule: '!has(self.partitions) || self.partitions > 0 || has(self.code.streaming)'
              message: 0 is valid only for Streaming jobs; a Python job is map-only if it defines no reducer
              fieldPath: .partitions
            - rule: '(has(self.code)) ? (has(oldSelf.code)) && self.code == oldSelf.code : !(has(oldSelf.code))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .code
              reason: FieldValueForbidden
            - rule: '(has(self.input)) ? (has(oldSelf.input)) && self.input == oldSelf.input : !(has(oldSelf.input))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .input
              reason: FieldValueForbidden
            - rule: '(has(self.output)) ? (has(oldSelf.output)) && self.output == oldSelf.output : !(has(oldSelf.output))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .output
              reason: FieldValueForbidden
            - rule: '(has(self.partitions)) ? (has(oldSelf.partitions)) && self.partitions == oldSelf.partitions
                : !(has(oldSelf.partitions))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .partitions
              reason: FieldValueForbidden
            - rule: '(has(self.fileName)) ? (has(oldSelf.fileName)) && self.fileName == oldSelf.fileName : !(has(oldSelf.fileName))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .fileName
              reason: FieldValueForbidden
            - rule: '(has(self.params)) ? (has(oldSelf.params)) && self.params == oldSelf.params : !(has(oldSelf.params))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .params
              reason: FieldValueForbidden
            - rule: '(has(self.files)) ? (has(oldSelf.files)) && self.files == oldSelf.files : !(has(oldSelf.files))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .files
              reason: FieldValueForbidden
            - rule: '(has(self.requirements)) ? (has(oldSelf.requirements)) && self.requirements == oldSelf.requirements
                : !(has(oldSelf.requirements))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .requirements
              reason: FieldValueForbidden
            - rule: '(has(self.env)) ? (has(oldSelf.env)) && self.env == oldSelf.env : !(has(oldSelf.env))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .env
              reason: FieldValueForbidden
            - rule: '(has(self.envFrom)) ? (has(oldSelf.envFrom)) && self.envFrom == oldSelf.envFrom : !(has(oldSelf.envFrom))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .envFrom
              reason: FieldValueForbidden
            - rule: '(has(self.storage)) ? (has(oldSelf.storage)) && self.storage == oldSelf.storage : !(has(oldSelf.storage))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .storage
              reason: FieldValueForbidden
            - rule: '(has(self.profile)) ? (has(oldSelf.profile)) && self.profile == oldSelf.profile : !(has(oldSelf.profile))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .profile
              reason: FieldValueForbidden
            - rule: '(has(self.image)) ? (has(oldSelf.image)) && self.image == oldSelf.image : !(has(oldSelf.image))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .image
              reason: FieldValueForbidden
            - rule: '(has(self.serviceAccountName)) ? (has(oldSelf.serviceAccountName)) && self.serviceAccountName
                == oldSelf.serviceAccountName : !(has(oldSelf.serviceAccountName))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .serviceAccountName
              reason: FieldValueForbidden
            - rule: '(has(self.template)) ? (has(oldSelf.template)) && self.template == oldSelf.template : !(has(oldSelf.template))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .template
              reason: FieldValueForbidden
            - rule: '(has(self.coordinator)) ? (has(oldSelf.coordinator)) && self.coordinator == oldSelf.coordinator
                : !(has(oldSelf.coordinator))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .coordinator
              reason: FieldValueForbidden
            - rule: '(has(self.mappers) && has(self.mappers.resources)) ? (has(oldSelf.mappers) && has(oldSelf.mappers.resources))
                && self.mappers.resources == oldSelf.mappers.resources : !(has(oldSelf.mappers) && has(oldSelf.mappers.resources))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .mappers.resources
              reason: FieldValueForbidden
            - rule: '(has(self.mappers) && has(self.mappers.template)) ? (has(oldSelf.mappers) && has(oldSelf.mappers.template))
                && self.mappers.template == oldSelf.mappers.template : !(has(oldSelf.mappers) && has(oldSelf.mappers.template))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .mappers.template
              reason: FieldValueForbidden
            - rule: '(has(self.mappers) && has(self.mappers.scratch)) ? (has(oldSelf.mappers) && has(oldSelf.mappers.scratch))
                && self.mappers.scratch == oldSelf.mappers.scratch : !(has(oldSelf.mappers) && has(oldSelf.mappers.scratch))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .mappers.scratch
              reason: FieldValueForbidden
            - rule: '(has(self.reducers) && has(self.reducers.resources)) ? (has(oldSelf.reducers) && has(oldSelf.reducers.resources))
                && self.reducers.resources == oldSelf.reducers.resources : !(has(oldSelf.reducers) && has(oldSelf.reducers.resources))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .reducers.resources
              reason: FieldValueForbidden
            - rule: '(has(self.reducers) && has(self.reducers.template)) ? (has(oldSelf.reducers) && has(oldSelf.reducers.template))
                && self.reducers.template == oldSelf.reducers.template : !(has(oldSelf.reducers) && has(oldSelf.reducers.template))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .reducers.template
              reason: FieldValueForbidden
            - rule: '(has(self.reducers) && has(self.reducers.scratch)) ? (has(oldSelf.reducers) && has(oldSelf.reducers.scratch))
                && self.reducers.scratch == oldSelf.reducers.scratch : !(has(oldSelf.reducers) && has(oldSelf.reducers.scratch))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .reducers.scratch
              reason: FieldValueForbidden
            - rule: '(has(self.maxAttempts)) ? (has(oldSelf.maxAttempts)) && self.maxAttempts == oldSelf.maxAttempts
                : !(has(oldSelf.maxAttempts))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .maxAttempts
              reason: FieldValueForbidden
            - rule: '(has(self.taskTimeoutSeconds)) ? (has(oldSelf.taskTimeoutSeconds)) && self.taskTimeoutSeconds
                == oldSelf.taskTimeoutSeconds : !(has(oldSelf.taskTimeoutSeconds))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .taskTimeoutSeconds
              reason: FieldValueForbidden
            - rule: '(has(self.speculation)) ? (has(oldSelf.speculation)) && self.speculation == oldSelf.speculation
                : !(has(oldSelf.speculation))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .speculation
              reason: FieldValueForbidden
            - rule: '(has(self.pendingTimeoutSeconds)) ? (has(oldSelf.pendingTimeoutSeconds)) && self.pendingTimeoutSeconds
                == oldSelf.pendingTimeoutSeconds : !(has(oldSelf.pendingTimeoutSeconds))'
              message: cannot be changed; delete the job and create it again
              fieldPath: .pendingTimeoutSeconds
              reason: FieldValueForbidden
          status:
            description: The state most recently observed by the operator.
            default:
              observedGeneration: -1
            type: object
            properties:
              phase:
                description: Pending, Running, Suspended, Succeeded or Failed.
                type: string
                enum:
                - Failed
                - Pending
                - Running
                - Succeeded
                - Suspended
              message:
                description: Why the job is waiting, or why it failed.
                type: string
              conditions:
                description: The conditions that are currently true.
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  properties:
                    type:
                      description: Complete, Failed, FailureTarget or Suspended, as in batch/v1; Reconciling or
                        Stalled, which Helm and Flux read.
                      type: string
                    status:
                      description: Whether the condition is true.
                      type: string
                      enum:
                      - 'False'
                      - 'True'
                      - Unknown
                    reason:
                      description: The machine-readable cause, in CamelCase.
                      type: string
                    lastTransitionTime:
                      description: When the condition became true.
                      type: string
                      format: date-time
                    message:
                      description: The human-readable cause.
                      type: string
              observedGeneration:
                description: The metadata.generation that this status reflects.
                type: integer
                format: int64
              step:
                description: The current step and the step count, such as 2/3.
                type: string
              maps:
                description: The current step's map tasks, done/total.
                type: string
              reduces:
                description: The current step's reduce tasks, done/total.
                type: string
              progress:
                description: Step and task progress as numeric fields.
                type: object
                required:
                - step
                - inputBytes
                - maps
                - reduces
                properties:
                  step:
                    description: The number of the current step, starting at 1.
                    type: integer
                    format: int64
                  inputBytes:
                    description: The current step's input size in bytes.
                    type: integer
                    format: int64
                  maps:
                    description: The current step's map tasks.
                    type: object
                    properties:
                      done:
                        description: The number of completed tasks.
                        type: integer
                        format: int64
                      total:
                        description: The total number of tasks.
                        type: integer
                        format: int64
                      fraction:
                        description: Progress from 0 to 1, including that of running tasks.
                        type: number
                  reduces:
                    description: The current step's reduce tasks.
                    type: object
                    properties:
                      done:
                        description: The number of completed tasks.
                        type: integer
                        format: int64
                      total:
                        description: The total number of tasks.
                        type: integer
                        format: int64
                      fraction:
                        description: Progress from 0 to 1, including that of running tasks.
                        type: number
                  steps:
                    description: The number of steps. Unset for a generator job.
                    type: integer
                    format: int64
              counters:
                description: User-defined and built-in counters.
                type: object
                additionalProperties:
                  type: number
              countersOmitted:
                description: The number of counters omitted to limit the status size. _SUCCESS has all counters.
                type: integer
                format: int64
              speculativeAttempts:
                description: The number of speculative attempts. Set when the job succeeds.
                type: integer
                format: int64
              run:
                description: The run's ID, as in _SUCCESS.
                type: string
              epoch:
                description: The current coordinator's epoch. Workers reject requests with a lower one.
                type: integer
                format: int64
              failures:
                description: Pod failures that count toward backoffLimit.
                type: integer
                format: int64
              startTime:
                description: When the job started or was last resumed.
                type: string
                format: date-time
              completionTime:
                description: When the job succeeded or failed.
                type: string
                format: date-time
              ledger:
                description: The operator's internal state.
                type: object
                properties:
                  image:
                    description: The default image when the job started. Operator upgrades do not change it.
                    type: string
                  lastMapper:
                    description: The highest ordinal used in a mapper pod's name.
                    type: integer
                    format: int64
                  lastReducer:
                    description: The highest ordinal used in a reducer pod's name.
                    type: integer
                    format: int64
                  countedFailures:
                    description: The number of counted failures of each existing pod.
                    type: object
                    additionalProperties:
                      type: integer
                      format: int64
                  silentCoordinators:
                    description: The number of coordinators replaced as unresponsive.
                    type: integer
                    format: int64
                  unusableWorkers:
                    description: The number of workers replaced as unhealthy since the job last made progress.
                    type: integer
                    format: int64
                  unusableSince:
                    description: When the first of those workers was replaced.
                    type: string
                    format: date-time
                  avoidedNodes:
                    description: Nodes on which a pod was unresponsive or unhealthy. New pods prefer others.
                    type: array
                    items:
                      type: string
                  stopTime:
                    description: When the operator requested the coordinator to stop.
                    type: string
                    format: date-time
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cronmapreducejobs.podfold.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: podfold.dev
  scope: Namespaced
  names:
    kind: CronMapReduceJob
    plural: cronmapreducejobs
    singular: cronmapreducejob
    shortNames:
    - cronmrjob
    categories:
    - podfold
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Schedule
      type: string
      jsonPath: .spec.schedule
    - name: Timezone
      type: string
      jsonPath: .spec.timeZone
    - name: Suspend
      type: boolean
      jsonPath: .spec.suspend
    - name: Last schedule
      type: date
      jsonPath: .status.lastScheduleTime
    - name: Next schedule
      type: string
      jsonPath: .status.nextScheduleTime
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Creates a MapReduceJob on a cron schedule.
        type: object
        required:
        - spec
        properties:
          spec:
            description: The schedule and the job template. Changes apply only to jobs created later.
            type: object
            required:
            - schedule
            - jobTemplate
            properties:
              schedule:
                description: Five cron fields, or a macro such as @daily.
                type: string
                minLength: 1
                maxLength: 256
              jobTemplate:
                description: The job to create at each scheduled time.
                type: object
                required:
                - spec
                properties:
                  spec:
                    description: Each job's spec. Paths and params may contain {time:%H} and {yesterday:%Y-%m-%d}.
                    type: object
                    required:
                    - code
                    - input
                    - output
                    properties:
                      code:
                        description: The job's code. Set exactly one source.
                        type: object
                        properties:
                          inline:
                            description: The source code of the job file.
                            type: string
                          configMap:
                            description: A ConfigMap that contains the job's files.
                            type: object
                            required:
                            - name
                            properties:
                              name:
                                description: The ConfigMap's name. Each of its keys is a file in the working directory.
                                type: string
                                minLength: 1
                                maxLength: 253
                              key:
                                description: 'The job''s .py or .zip file. Default: job.py, or the only key.'
                                type: string
                                minLength: 1
                                maxLength: 253
                          url:
                            description: The URL of a .py or .zip file.
                            type: string
                            minLength: 1
                            maxLength: 4096
                            x-kubernetes-validations:
                            - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')
                              message: must be a URL such as s3://bucket/prefix/, because pods cannot see local
                                paths
                          module:
                            description: A module that the image can import.
                            type: string
                            minLength: 1
                            maxLength: 253
                          streaming:
                            description: Commands in any language, as in Hadoop Streaming.
                            type: object
                            required:
                            - mapper
                            properties:
                              mapper:
                                description: The shell command that maps input lines.
                                type: string
                              combiner:
                                description: The shell command that combines a map task's sorted lines.
                                type: string
                              reducer:
                                description: 'The shell command that reduces sorted lines. Default: identity.'
                                type: string
                              options:
                                description: Hadoop Streaming's -D settings.
                                type: object
                                additionalProperties:
                                  type: string
                        x-kubernetes-validations:
                        - rule: '[has(self.inline), has(self.configMap), has(self.url), has(self.module), has(self.streaming)].exists_one(present,
                            present)'
                          message: must set exactly one of inline, configMap, url, module, streaming
                      input:
                        description: The job's input.
                        type: object
                        required:
                        - paths
                        properties:
                          paths:
                            description: Input files, directories or glob patterns.
                            type: array
                            minItems: 1
                            maxItems: 5000
                            items:
                              type: string
                              minLength: 1
                              maxLength: 4096
                              x-kubernetes-validations:
                              - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')
                                message: must be a URL such as s3://bucket/prefix/, because pods cannot see local
                                  paths
                          format:
                            description: 'The input format. Default: inferred from each file''s extension, else
                              text.'
                            type: string
                            enum:
                            - csv
                            - file
                            - jsonl
                            - parquet
                            - text
                          encoding:
                            description: 'The encoding of text, JSON Lines and CSV. Default: UTF-8.'
                            type: string
                            minLength: 1
                            maxLength: 253
                          delimiter:
                            description: 'The CSV delimiter. Default: a comma, or a tab in .tsv files.'
                            type: string
                            minLength: 1
                            maxLength: 253
                          splitSize:
                            description: 'The input size per map task, such as 64Mi. Default: derived from the total
                              size.'
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - rule: 'type(self) == int ? self > 0 : self.matches(r''^([0-9]+(?:\.[0-9]+)?)(k|[KMGT]i?)?$'')
                                && self.matches(''[1-9]'')'
                              message: 'must be a size: bytes, or a number and a unit, such as 64Mi, 2Gi or 500M'
                          maxBadRecords:
                            description: 'The maximum number of bad records that the job may skip in total. Default:
                              0.'
                            type: integer
                            format: int64
                            minimum: 0
                          storage:
                            description: 'The store of the input. Default: spec.storage.'
                            type: object
                            properties:
                              endpoint:
                                description: 'The S3 server''s URL. Default: AWS_ENDPOINT_URL, else AWS.'
                                type: string
                                minLength: 1
                                maxLength: 4096
                              secretRef:
                                description: A Secret with this store's AWS_* variables.
                                type: object
                                required:
                                - name
                                properties:
                                  name:
                                    description: The Secret's name, in the job's namespace.
                                    type: string
                                    minLength: 1
                                    maxLength: 253
                              caBundle:
                                description: PEM certificates to trust for this store.
                                type: string
                          quoting:
                            description: 'How CSV escapes a quote. Default: rfc4180.'
                            type: string
                            enum:
                            - backslash
                            - none
                            - rfc4180
                          columns:
                            description: The column names of CSV files without a header.
                            type: array
                            minItems: 1
                            items:
                              type: string
                          skipRows:
                            description: 'The number of rows above the header of each CSV file. Default: 0.'
                            type: integer
                            format: int64
                            minimum: 0
                      output:
                        description: The job's output.
                        type: object
                        required:
                        - path
                        properties:
                          path:
                            description: The output directory for the part files.
                            type: string
                            minLength: 1
                            maxLength: 4096
                            x-kubernetes-validations:
                            - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')
                              message: must be a URL such as s3://bucket/prefix/, because pods cannot see local
                                paths
                          format:
                            description: 'The format of the part files. Default: text.'
                            type: string
                            enum:
                            - jsonl
                            - parquet
                            - text
                          compression:
                            description: The compression codec of the part files.
                            type: string
                            enum:
                            - gzip
                            - zstd
                          overwrite:
                            description: 'Replace an existing result when the new one is committed. Default: false.'
                            type: boolean
                          storage:
                            description: 'The store of the output. Default: spec.storage.'
                            type: object
                            properties:
                              endpoint:
                                description: 'The S3 server''s URL. Default: AWS_ENDPOINT_URL, else AWS.'
                                type: string
                                minLength: 1
                                maxLength: 4096
                              secretRef:
                                description: A Secret with this store's AWS_* variables.
                                type: object
                                required:
                                - name
                                properties:
                                  name:
                                    description: The Secret's name, in the job's namespace.
                                    type: string
                                    minLength: 1
                                    maxLength: 253
                              caBundle:
                                description: PEM certificates to trust for this store.
                                type: string
                      partitions:
                        description: 'The number of reduce tasks and part files. Default: derived from the input
                          size. 0 makes a Streaming job map-only.'
                        type: integer
                        format: int64
                        minimum: 0
                        maximum: 100000
                      fileName:
                        description: 'The file name of code.inline in tracebacks. Default: job.py.'
                        type: string
                        pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]{0,200}\.py$
                      params:
                        description: Parameters that the code reads from task.params.
                        type: object
                        additionalProperties:
                          type: string
                      files:
                        description: URLs of side files for the working directory; URL#NAME renames.
                        type: array
                        items:
                          type: string
                          minLength: 1
                          maxLength: 4096
                          x-kubernetes-validations:
                          - rule: self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')
                              || self.startsWith('/etc/podfold/files/')
                            message: must be a URL such as s3://bucket/prefix/, because pods cannot see local paths
                        maxItems: 5000
                      requirements:
                        description: Python packages to install, once per pod.
                        type: array
                        items:
                          type: string
                          minLength: 1
                          maxLength: 4096
                      env:
                        description: Environment variables, as in a container.
                        type: array
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      envFrom:
                        description: Secrets and ConfigMaps with environment variables, as in a container.
                        type: array
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      storage:
                        description: 'The S3 store. Default: configured by the AWS_* environment variables.'
                        type: object
                        properties:
                          endpoint:
                            description: 'The S3 server''s URL. Default: AWS_ENDPOINT_URL, else AWS.'
                            type: string
                            minLength: 1
                            maxLength: 4096
                          secretRef:
                            description: A Secret with this store's AWS_* variables.
                            type: object
                            required:
                            - name
                            properties:
                              name:
                                description: The Secret's name, in the job's namespace.
                                type: string
                                minLength: 1
                                maxLength: 253
                          caBundle:
                            description: PEM certificates to trust for this store.
                            type: string
                      profile:
                        description: 'Profile the user code, for the report. Default: false.'
                        type: boolean
                      image:
                        description: 'The image of the job''s pods. Default: the image configured in the operator.'
                        type: string
                        minLength: 1
                        maxLength: 4096
                      serviceAccountName:
                        description: The pods' service account.
                        type: string
                        minLength: 1
                        maxLength: 253
                      template:
                        description: A pod template for every role. The container's name is podfold.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      coordinator:
                        description: The coordinator's pod.
                        type: object
                        properties:
                          resources:
                            description: The container's resource requests and limits.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          template:
                            description: A pod template, merged over spec.template.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                      mappers:
                        description: The mapper pods.
                        type: object
                        properties:
                          resources:
                            description: The container's resource requests and limits.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          template:
                            description: A pod template, merged over spec.template.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          replicas:
                            description: The maximum number of concurrent pods. Can be changed while the job runs.
                            type: integer
                            format: int64
                            minimum: 0
                          scratch:
                            description: The size limit of each pod's emptyDir.
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - rule: 'type(self) == int ? self > 0 : self.matches(r''^([0-9]+(?:\.[0-9]+)?)(k|[KMGT]i?)?$'')
                                && self.matches(''[1-9]'')'
                              message: 'must be a size: bytes, or a number and a unit, such as 64Mi, 2Gi or 500M'
                      reducers:
                        description: The reducer pods.
                        type: object
                        properties:
                          resources:
                            description: The container's resource requests and limits.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          template:
                            description: A pod template, merged over spec.template.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          replicas:
                            description: The maximum number of concurrent pods. Can be changed while the job runs.
                            type: integer
                            format: int64
                            minimum: 0
                          scratch:
                            description: The size limit of each pod's emptyDir.
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - rule: 'type(self) == int ? self > 0 : self.matches(r''^([0-9]+(?:\.[0-9]+)?)(k|[KMGT]i?)?$'')
                                && self.matches(''[1-9]'')'
                              message: 'must be a size: bytes, or a number and a unit, such as 64Mi, 2Gi or 500M'
                      maxAttempts:
                        description: 'The number of failed attempts of one task that fails the job. Default: 4.'
                        type: integer
                        format: int64
                        minimum: 1
                      taskTimeoutSeconds:
                        description: 'The timeout for a task attempt that reports no progress. Default: 600.'
                        type: integer
                        format: int64
                        minimum: 1
                      speculation:
                        description: 'Enable speculative execution of slow tasks. Default: true.'
                        type: boolean
                      pendingTimeoutSeconds:
                        description: 'The timeout for a pod that cannot start. Waiting for capacity does not count.
                          Default: 300.'
                        type: integer
                        format: int64
                        minimum: 1
                      suspend:
                        description: 'Delete all pods, and retain the completed steps and reduce tasks. Default:
                          false.'
                        type: boolean
                      backoffLimit:
                        description: 'The maximum number of pod failures, not counting disruptions. Default: 6.'
                        type: integer
                        format: int64
                        minimum: 0
                      activeDeadlineSeconds:
                        description: The maximum duration of the job.
                        type: integer
                        format: int64
                        minimum: 1
                      ttlSecondsAfterFinished:
                        description: The delay after which a finished job is deleted.
                        type: integer
                        format: int64
                        minimum: 0
                    x-kubernetes-validations:
                    - rule: '!has(self.partitions) || self.partitions > 0 || has(self.code.streaming)'
                      message: 0 is valid only for Streaming jobs; a Python job is map-only if it defines no reducer
                      fieldPath: .partitions
                  metadata:
                    description: Each job's metadata.
                    type: object
                    properties:
                      labels:
                        description: Labels of each job.
                        type: object
                        additionalProperties:
                          type: string
                      annotations:
                        description: Annotations of each job.
                        type: object
                        additionalProperties:
                          type: string
              timeZone:
                description: 'The schedule''s time zone, such as Europe/Paris. Default: UTC.'
                type: string
                minLength: 1
                maxLength: 253
              concurrencyPolicy:
                description: 'If an earlier job is unfinished: run concurrently, wait for it, or delete it. Default:
                  Allow.'
                type: string
                enum:
                - Allow
                - Forbid
                - Replace
              startingDeadlineSeconds:
                description: 'The maximum delay of a job after its scheduled time. Default: unlimited.'
                type: integer
                format: int64
                minimum: 0
              suspend:
                description: 'Stop creating jobs. Running jobs are not affected. Default: false.'
                type: boolean
              successfulJobsHistoryLimit:
                description: 'The number of succeeded jobs to retain. Default: 3.'
                type: integer
                format: int64
                minimum: 0
              failedJobsHistoryLimit:
                description: 'The number of failed jobs to retain. Default: 1.'
                type: integer
                format: int64
                minimum: 0
          status:
            description: The state most recently observed by the operator.
            default:
              observedGeneration: -1
            type: object
            properties:
              message:
                description: Why no job is being created.
                type: string
              conditions:
                description: Contains Stalled while no job can be created.
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  properties:
                    type:
                      description: Complete, Failed, FailureTarget or Suspended, as in batch/v1; Reconciling or
                        Stalled, which Helm and Flux read.
                      type: string
                    status:
                      description: Whether the condition is true.
                      type: string
                      enum:
                      - 'False'
                      - 'True'
                      - Unknown
                    reason:
                      description: The machine-readable cause, in CamelCase.
                      type: string
                    lastTransitionTime:
                      description: When the condition became true.
                      type: string
                      format: date-time
                    message:
                      description: The human-readable cause.
                      type: string
              observedGeneration:
                description: The metadata.generation that this status reflects.
                type: integer
                format: int64
              active:
                description: The names of the most recent unfinished jobs.
                type: array
                items:
                  type: string
              lastScheduleTime:
                description: The scheduled time of the latest job.
                type: string
                format: date-time
              lastSuccessfulTime:
                description: When a job last succeeded.
                type: string
                format: date-time
              nextScheduleTime:
                description: The next scheduled time.
                type: string
                format: date-time
{{- end }}
