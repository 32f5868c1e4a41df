# AKS workers with a clusterProfileRef, through Microsoft Entra Workload ID.
# NOT RUN ON AKS: this file is only rendered. Replace the upper-case placeholders.
# On each worker, add the identity's object ID to the bindings in kubeconfigs.example/rbac/, as a User.
serviceAccount:
  annotations:
    azure.workload.identity/client-id: CLIENT_ID
podLabels:
  azure.workload.identity/use: "true"

workers:
  useKueueSecrets: false
  clusterProfileProviders:
    # Must equal the name in each ClusterProfile's status.accessProviders.
    - name: azure
      execConfig:
        apiVersion: client.authentication.k8s.io/v1beta1
        command: /plugins/kubelogin
        args: [get-token, --login, workloadidentity, --server-id, AKS_SERVER_APPLICATION_ID]
        interactiveMode: Never

initContainers:
  - name: install-plugin
    # An image of yours that contains `cp` and a statically linked kubelogin.
    image: PLUGIN_IMAGE
    command: [cp, /usr/local/bin/kubelogin, /plugins/kubelogin]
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
