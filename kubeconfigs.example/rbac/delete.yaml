# For a worker, in addition to read.yaml: the permissions to delete.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mkgc:delete
rules:
  # Removes Kueue's resource-in-use finalizer from a mirror Workload that is being deleted.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [patch]}
  # Marks a pod group's mirror Workload Finished, or its pods would hang in Terminating.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
  # Deletes a mirror, and reads it to confirm the deletion.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, delete]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, delete]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, delete]}
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [get, delete]
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, delete]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get, delete]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [get, delete]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, delete]}
  - {apiGroups: [workload.codeflare.dev], resources: [appwrappers], verbs: [get, delete]}
  # Add each of Kueue's externalFrameworks, such as:
  # - {apiGroups: [tekton.dev], resources: [pipelineruns], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mkgc:delete
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "mkgc:delete"}
subjects:
  - {kind: ServiceAccount, name: collector, namespace: mkgc}
