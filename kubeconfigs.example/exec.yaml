# An exec plugin. mkgc runs one only from your own files, never from one of Kueue's Secrets.
# The image has no plugin: copy one in with the chart's initContainers, or extend the image.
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
      exec:
        apiVersion: client.authentication.k8s.io/v1
        command: PATH_OF_THE_PLUGIN
        args: [get-token]
        interactiveMode: Never
