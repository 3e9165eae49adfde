apiVersion: apps/v1
kind: Deployment
metadata:
  name: flows
spec:
  # A pod that stops pauses the schedules, so it must be gone before the next one resumes them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: flows}
  template:
    metadata:
      labels: {app: flows}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      terminationGracePeriodSeconds: 120
      containers:
        - name: flows
          image: metarank
          args: [metarank, serve]
          envFrom:
            - configMapRef: {name: settings}
          env:
            - {name: AWS_ACCESS_KEY_ID, valueFrom: {secretKeyRef: {name: secrets, key: AWS_ACCESS_KEY_ID}}}
            - {name: AWS_SECRET_ACCESS_KEY, valueFrom: {secretKeyRef: {name: secrets, key: AWS_SECRET_ACCESS_KEY}}}
            - {name: PREFECT_API_AUTH_STRING, valueFrom: {secretKeyRef: {name: secrets, key: PREFECT_API_AUTH_STRING}}}
          resources:
            requests: {cpu: "2", memory: 4Gi}
