# Counts words daily at 03:00, into a directory named after the previous day.
apiVersion: podfold.dev/v1
kind: CronMapReduceJob
metadata:
  name: nightly
spec:
  schedule: "0 3 * * *"
  timeZone: America/Toronto
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      code:
        inline: |
          from podfold import Count

          def mapper(offset, line):
              for word in line.split():
                  yield word, None

          reducer = Count()
      input:
        paths: [s3://books/]
      output:
        path: "s3://results/nightly/{yesterday:%Y-%m-%d}/"
      envFrom:
        - secretRef: {name: s3}
      mappers: {replicas: 1}
      reducers: {replicas: 0}
