apiVersion: v1
kind: Namespace
metadata:
  name: mkgc
  labels:
    pod-security.kubernetes.io/enforce: restricted
