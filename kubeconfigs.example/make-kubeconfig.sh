#!/usr/bin/env bash
# Prints a kubeconfig for the ServiceAccount of rbac/read.yaml on one worker.
set -euo pipefail

fail() {
  echo "$1" >&2
  exit "${2:-1}"
}

[[ $# == [12] && $1 != -* ]] || fail "usage: ${0##*/} CONTEXT [LIFETIME] > FILE
  CONTEXT   the worker's context in your kubeconfig
  LIFETIME  of the token: 8760h by default, or \"forever\" to store it in a Secret on the worker" 2
context=$1 lifetime=${2:-8760h}

run_kubectl() { kubectl --context "$context" --namespace mkgc "$@"; }
get_cluster_field() { run_kubectl config view --minify --flatten -o "jsonpath={.clusters[0].cluster.$1}"; }

create_permanent_token() {
  run_kubectl apply -f - >&2 <<YAML || return
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: collector-token
  annotations: {kubernetes.io/service-account.name: collector}
YAML
  run_kubectl wait secret/collector-token '--for=jsonpath={.data.token}' --timeout=30s >&2 || return
  run_kubectl get secret collector-token -o 'go-template={{.data.token | base64decode}}'
}

account=$(run_kubectl get serviceaccount collector --ignore-not-found -o name)
[[ $account ]] || fail "$context has no ServiceAccount mkgc/collector. Apply rbac/read.yaml there first."
[[ $(get_cluster_field insecure-skip-tls-verify) != true ]] ||
  fail "$context skips TLS verification, which would expose the token. Set its certificate-authority."

if [[ $lifetime == forever ]]; then
  token=$(create_permanent_token)
else
  token=$(run_kubectl create token collector --duration "$lifetime")
  echo "The worker may have capped the token's lifetime. \`mkgc doctor\` shows its expiry." >&2
fi

cat <<YAML
apiVersion: v1
kind: Config
current-context: worker
contexts:
  - {name: worker, context: {cluster: worker, user: mkgc}}
users:
  - {name: mkgc, user: {token: "$token"}}
clusters:
  - name: worker
    cluster:
YAML
for field in server certificate-authority-data tls-server-name proxy-url; do
  value=$(get_cluster_field "$field")
  [[ -z $value ]] || echo "      $field: \"$value\""
done
