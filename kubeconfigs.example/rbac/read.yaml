# For a worker: mkgc's ServiceAccount, and the permissions of a dry run.
apiVersion: v1
kind: Namespace
metadata:
  name: mkgc
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: collector
  namespace: mkgc
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mkgc:read
rules:
  # Finds mirrors by their label, and reads a job to determine whether it is running.
  # Omit only kinds that the worker does not serve.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list, watch]}
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [get, list, watch]
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, watch]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get, list, watch]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [get, list, watch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, list, watch]}
  - {apiGroups: [workload.codeflare.dev], resources: [appwrappers], verbs: [get, list, watch]}
  # Add each of Kueue's externalFrameworks, such as:
  # - {apiGroups: [tekton.dev], resources: [pipelineruns], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mkgc:read
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "mkgc:read"}
subjects:
  - {kind: ServiceAccount, name: collector, namespace: mkgc}
