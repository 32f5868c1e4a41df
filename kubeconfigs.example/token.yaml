# A ServiceAccount's token, as make-kubeconfig.sh writes it.
apiVersion: v1
kind: Config
current-context: worker
contexts:
  - {name: worker, context: {cluster: worker, user: mkgc}}
clusters:
  - name: worker
    cluster:
      server: https://worker.example.com:6443
      certificate-authority-data: BASE64_OF_THE_CA_CERTIFICATE
users:
  - name: mkgc
    user:
      token: THE_TOKEN
