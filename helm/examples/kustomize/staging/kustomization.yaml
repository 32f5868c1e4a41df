# kustomize build --enable-helm .
# It has no top-level `namespace`, which would move the Roles out of Kueue's namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
helmGlobals:
  chartHome: ../../../..
helmCharts:
  - name: helm
    releaseName: mkgc
    namespace: mkgc
    valuesFile: values.yaml
