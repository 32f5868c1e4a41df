# EKS workers with a clusterProfileRef, through an IAM role for mkgc's ServiceAccount.
# NOT RUN ON EKS: this file is only rendered. Replace the upper-case placeholders.
# On each worker, give the role an access entry with a Kubernetes group, and add that group to the bindings in
# kubeconfigs.example/rbac/.
serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT_ID:role/ROLE_NAME

workers:
  useKueueSecrets: false
  clusterProfileProviders:
    # Must equal the name in each ClusterProfile's status.accessProviders.
    - name: eks
      execConfig:
        apiVersion: client.authentication.k8s.io/v1beta1
        command: /plugins/aws-iam-authenticator
        args: [token]
        interactiveMode: Never
      # A token is valid for one cluster. Each ClusterProfile supplies [--cluster-id, CLUSTER_NAME] in its
      # extension clusterprofiles.multicluster.x-k8s.io/exec/additional-args, so its authors control the arguments.
      # Kueue ignores that extension, and needs its own provider configuration.
      profileSourcedCLIArgsPolicy: Append

initContainers:
  - name: install-plugin
    # An image of yours that contains `cp` and a statically linked aws-iam-authenticator.
    image: PLUGIN_IMAGE
    command: [cp, /usr/local/bin/aws-iam-authenticator, /plugins/aws-iam-authenticator]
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
