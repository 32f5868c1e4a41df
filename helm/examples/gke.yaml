# GKE workers with a clusterProfileRef, through Workload Identity Federation for GKE.
# NOT RUN ON GKE: this file is only rendered. Replace the upper-case placeholders.
# On each worker, add the IAM service account's address to the bindings in kubeconfigs.example/rbac/, as a User.
# With networkPolicy.enabled, allow egress to the GKE metadata server.
serviceAccount:
  annotations:
    iam.gke.io/gcp-service-account: SERVICE_ACCOUNT@PROJECT_ID.iam.gserviceaccount.com

workers:
  useKueueSecrets: false
  clusterProfileProviders:
    # Must equal the name in each ClusterProfile's status.accessProviders.
    - name: google
      execConfig:
        apiVersion: client.authentication.k8s.io/v1beta1
        command: /plugins/gke-gcloud-auth-plugin
        args: [--use_application_default_credentials]
        interactiveMode: Never

initContainers:
  - name: install-plugin
    # An image of yours that contains `cp` and a statically linked gke-gcloud-auth-plugin.
    image: PLUGIN_IMAGE
    command: [cp, /usr/local/bin/gke-gcloud-auth-plugin, /plugins/gke-gcloud-auth-plugin]
    volumeMounts:
      - {name: plugins, mountPath: /plugins}
    # Equal, so that the pod keeps the Guaranteed QoS class.
    resources:
      requests: {cpu: 500m, memory: 128Mi}
      limits: {cpu: 500m, memory: 128Mi}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
extraVolumes:
  - {name: plugins, emptyDir: {}}
extraVolumeMounts:
  - {name: plugins, mountPath: /plugins, readOnly: true}
