# Counts every word, with the code in the manifest.
apiVersion: podfold.dev/v1
kind: MapReduceJob
metadata:
  name: wordcount
spec:
  code:
    inline: |
      from podfold import Sum

      def mapper(offset, line):
          for word in line.split():
              yield word, 1

      reducer = Sum()
  input:
    paths: [s3://books/]
    splitSize: 128Ki # Only so that this small input produces several map tasks.
  output:
    path: s3://results/wordcount/
  envFrom:
    - secretRef: {name: s3}
  partitions: 2
  mappers: {replicas: 2}
  reducers: {replicas: 2}
