# Counts one word with a single reducer. The code is in a ConfigMap, and the word is a parameter.
apiVersion: v1
kind: ConfigMap
metadata:
  name: one-word
data:
  job.py: |
    from podfold import Sum, task

    def mapper(offset, line):
        word = task.params["word"]
        yield word, line.split().count(word)

    reducer = Sum()
---
apiVersion: podfold.dev/v1
kind: MapReduceJob
metadata:
  name: one-word
spec:
  code:
    configMap: {name: one-word}
  params: {word: Python}
  input:
    paths: [s3://books/]
  output:
    path: s3://results/one-word/
  envFrom:
    - secretRef: {name: s3}
  partitions: 1
  mappers: {replicas: 1}
  reducers: {replicas: 1}
