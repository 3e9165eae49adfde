apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefect
spec:
  serviceName: prefect
  selector:
    matchLabels: {app: prefect}
  template:
    metadata:
      labels: {app: prefect}
    spec:
      automountServiceAccountToken: false
      # Kubernetes would set PREFECT_PORT and the like, which look like Prefect's own settings.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: prefect
          image: metarank
          args: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
          env:
            - name: PREFECT_SERVER_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: secrets, key: PREFECT_API_AUTH_STRING}}
            - name: PREFECT_SERVER_DATABASE_PASSWORD
              valueFrom: {secretKeyRef: {name: secrets, key: POSTGRES_PASSWORD}}
            - {name: PREFECT_SERVER_DATABASE_DRIVER, value: postgresql+asyncpg}
            - {name: PREFECT_SERVER_DATABASE_HOST, value: postgres}
            - {name: PREFECT_SERVER_DATABASE_NAME, value: prefect}
            - {name: PREFECT_SERVER_DATABASE_USER, value: prefect}
            - {name: PREFECT_SERVER_UI_API_URL, value: /api}
            # Leases that are kept in memory are lost on a restart, and their slots are then never freed.
            - name: PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE
              value: prefect.server.concurrency.lease_storage.filesystem
          readinessProbe:
            httpGet: {path: /api/health, port: 4200}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: home, mountPath: /home/metarank/.prefect}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: prefect
spec:
  selector: {app: prefect}
  ports:
    - port: 4200
