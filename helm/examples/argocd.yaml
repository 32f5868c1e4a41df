# For an app of apps in which Kueue's Application is in wave 0. Waves wait for an Application only if
# Argo CD has a health check for that kind; without one, this sync retries until Kueue's namespace exists.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: mkgc
  namespace: argocd
  annotations:
    argocd.argoproj.io/sync-wave: "1"
spec:
  project: default
  source:
    repoURL: URL_OF_YOUR_COPY_OF_THIS_REPOSITORY
    targetRevision: main
    path: helm
    helm:
      releaseName: mkgc
      valuesObject:
        dryRun: true
        image:
          repository: mkgc  # The repository to which you pushed the image.
  destination:
    name: in-cluster
    namespace: mkgc
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    managedNamespaceMetadata:
      labels:
        pod-security.kubernetes.io/enforce: restricted
    retry:
      limit: -1
      backoff: {duration: 10s, factor: 2, maxDuration: 3m}
