# A client certificate. Add its common name to the bindings in rbac/, as a User.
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
      client-certificate-data: BASE64_OF_THE_CERTIFICATE
      client-key-data: BASE64_OF_THE_KEY
