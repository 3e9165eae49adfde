# MetaRank on a cluster that has the Dask operator and NVIDIA's device plugin: see docs/team.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: metarank

resources: [namespace.yaml, postgres.yaml, prefect.yaml, dask.yaml, flows.yaml]

images:
  - name: metarank
    newName: registry.example.com/metarank

configMapGenerator:
  - name: settings
    literals:
      - METARANK_STORE=s3://your-bucket/metarank
      - METARANK_SCHEDULER=tcp://metarank-scheduler:8786
      - PREFECT_API_URL=http://prefect:4200/api

# The build fails without this file, and a pod does not start without the keys that it names.
secretGenerator:
  - name: secrets
    envs: [.env]

# Kustomize would not follow a changed name into the DaskCluster.
generatorOptions:
  disableNameSuffixHash: true
