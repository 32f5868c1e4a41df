apiVersion: v2
name: mkgc
description: A garbage collector for Kueue's MultiKueue
type: application
version: 0.2.0
appVersion: 0.2.0
# The first release whose PodDisruptionBudget has unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
keywords: [kueue, multikueue, garbage-collection]
