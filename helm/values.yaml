# A dry run records what it would delete, and has no write permission on the manager. false enables deletion.
dryRun: true

# Any setting of `mkgc run --help`, in camelCase. The chart derives mkgc's permissions from them.
#   settings:
#     kueueNamespace: kueue-system
#     enforceReasons: [rejected]
#     enforceNamespaceSelector: mkgc/enforce=true
settings: {}

image:
  # No image is published: build the Containerfile, push it, and set its repository here.
  repository: mkgc
  # Defaults to the chart's appVersion. A digest overrides the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name of the StatefulSet, the ServiceAccount, the Lease and the other namespaced objects.
# Defaults to mkgc for the release mkgc, and to mkgc-RELEASE for any other.
fullnameOverride: ""
# Added to every object and pod. They never change a selector or a volume claim.
commonLabels: {}

# One replica is the leader. The standbys keep their caches synced, so a failover needs no relist.
replicas: 2

# Requests equal limits, for the Guaranteed QoS class. docs/performance.md has the memory usage by fleet size.
resources:
  requests: {cpu: 500m, memory: 320Mi}
  limits: {cpu: 500m, memory: 320Mi}

# Serves /healthz, /readyz and /metrics.
port: 8080

# A volume for each replica's audit log, retained after an uninstall. Without it, records are written to
# standard output only. To change these values after the installation, see docs/install.md.
auditVolume:
  enabled: true
  # settings.auditMaxSize defaults to 88% of this size.
  size: 1Gi
  # Defaults to the cluster's default StorageClass.
  storageClassName: ""

# The sources of the workers' credentials.
workers:
  # Read the Secrets that the MultiKueueClusters reference. false removes the permission to get Secrets.
  useKueueSecrets: true
  # Limits that permission to these names. Defaults to every Secret in Kueue's namespace.
  kueueSecretNames: []
  # A Secret in this namespace with one kubeconfig per worker, keyed by its name. These override Kueue's.
  kubeconfigsSecret: ""
  # The exec plugins for workers with a clusterProfileRef, as [{name, execConfig}]. See examples/eks.yaml.
  clusterProfileProviders: []

serviceAccount:
  create: true
  name: ""
  annotations: {}

rbac:
  create: true
  # The job kinds whose quota mkgc may release. Remove those that the manager does not serve.
  jobKinds:
    - jobs.batch
    - jobsets.jobset.x-k8s.io
    - jaxjobs.kubeflow.org
    - mpijobs.kubeflow.org
    - paddlejobs.kubeflow.org
    - pytorchjobs.kubeflow.org
    - tfjobs.kubeflow.org
    - xgboostjobs.kubeflow.org
    - trainjobs.trainer.kubeflow.org
    - rayclusters.ray.io
    - rayjobs.ray.io
    - rayservices.ray.io
    - sparkapplications.sparkoperator.k8s.io
    - appwrappers.workload.codeflare.dev
  # The subjects that may run `mkgc plan` and `mkgc explain`, such as [{kind: Group, name: on-call}].
  viewers: []
  # The subjects that may also run `mkgc apply`. Neither they nor viewers may read Secrets.
  operators: []
  # The subjects that may run `mkgc audit --from-cluster`.
  auditReaders: []

# Omits the pod's UID and GIDs, which OpenShift assigns. `helm install` detects OpenShift without this.
openshift: false
# Overrides keys of the pod's securityContext, such as runAsUser or fsGroup. A null value removes its key.
podSecurityContext: {}

podDisruptionBudget:
  enabled: true

networkPolicy:
  enabled: false
  # The peers that may scrape the metrics. Defaults to none.
  metricsFrom: []
  # DNS (5353 on OpenShift) and the API servers. Add `to:` with their addresses to restrict it further.
  egress:
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
        - {protocol: UDP, port: 5353}
        - {protocol: TCP, port: 5353}
    - ports:
        - {protocol: TCP, port: 443}
        - {protocol: TCP, port: 6443}

monitoring:
  # The `job` label of mkgc's series. Defaults to the label that the PodMonitor sets: NAMESPACE/NAME.
  job: ""
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # The URL of your copy of docs/. Each alert's runbook_url points to operations.md under it.
    docsUrl: docs
    garbageStaysSeconds: 600
    # The names of the alerts to omit.
    disabled: []
  dashboard:
    enabled: false
    # The labels that Grafana's sidecar selects.
    labels: {grafana_dashboard: "1"}
    annotations: {}

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Defaults to a best-effort spread across nodes.
topologySpreadConstraints: []

# For a proxy (HTTPS_PROXY) or an exec plugin. MKGC_* variables are rejected, since they would bypass the
# permissions that the chart derives from `settings`.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
# Complete container specs. An init container can copy an exec plugin into one of extraVolumes.
initContainers: []
extraContainers: []
