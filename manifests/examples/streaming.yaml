# Counts lines by their number of fields, with shell commands as in Hadoop Streaming.
apiVersion: podfold.dev/v1
kind: MapReduceJob
metadata:
  name: streaming
spec:
  code:
    streaming:
      mapper: awk '{ print NF "\t" 1 }'
      reducer: awk '{ lines[$1] += $2 } END { for (fields in lines) print fields "\t" lines[fields] }'
  input:
    paths: [s3://books/]
  output:
    path: s3://results/streaming/
  envFrom:
    - secretRef: {name: s3}
  mappers: {replicas: 1}
  reducers: {replicas: 0} # The mapper pod also runs the reduce tasks.
