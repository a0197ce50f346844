apiVersion: v2
name: podfold
description: MapReduce for Python, native to Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
keywords: [mapreduce, batch, python, operator]
annotations:
  artifacthub.io/license: MIT
  artifacthub.io/operator: "true"
