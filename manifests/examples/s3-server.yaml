# A small S3 server (SeaweedFS) for trying podfold on kind, and the Secret `s3` that the example jobs use.
# Its credentials are public and its data is deleted with its pod: do not use it for anything else.
apiVersion: v1
kind: Secret
metadata:
  name: s3
stringData:
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: example
  AWS_SECRET_ACCESS_KEY: example-secret
  AWS_DEFAULT_REGION: us-east-1
---
apiVersion: v1
kind: Service
metadata:
  name: s3
spec:
  selector: {app: s3}
  ports:
    - port: 8333
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: s3
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: s3}
  template:
    metadata:
      labels: {app: s3}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: s3
          image: chrislusf/seaweedfs:4.48
          command:
            - weed
            - server
            - -dir=/data
            - -master.telemetry=false
            # The master, volume server and filer have no authentication, so they listen only within the pod.
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -s3
            - -s3.ip.bind=0.0.0.0
            # Every bucket allocates its own volumes, so allow many small volumes.
            - -volume.max=2000
            - -master.volumeSizeLimitMB=256
          envFrom:
            - secretRef: {name: s3}
          readinessProbe:
            tcpSocket: {port: 8333}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
