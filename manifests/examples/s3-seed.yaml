# Creates the buckets that the example jobs use, and fills `books` with Python's built-in help topics.
apiVersion: batch/v1
kind: Job
metadata:
  name: s3-seed
spec:
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      containers:
        - name: seed
          image: podfold:0.1.0
          command:
            - python
            - -c
            - |
              import boto3
              from itertools import batched
              from pydoc_data.topics import topics

              s3 = boto3.client("s3")
              existing = {bucket["Name"] for bucket in s3.list_buckets()["Buckets"]}
              for name in {"books", "results"} - existing:
                  s3.create_bucket(Bucket=name)
              for number, chapters in enumerate(batched(topics.values(), 25), start=1):
                  s3.put_object(Bucket="books", Key=f"python-{number}.txt", Body="\n".join(chapters))
          envFrom:
            - secretRef: {name: s3}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
