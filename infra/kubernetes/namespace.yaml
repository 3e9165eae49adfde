apiVersion: v1
kind: Namespace
metadata:
  name: metarank
---
# Dask runs whatever it is sent, so only our own pods and the operator may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: private
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
