#!/usr/bin/env bash
# A kind cluster with Envoy Gateway, three simulated model servers and the picker. See docs/kind.md.
set -euo pipefail

ENVOY_GATEWAY=v1.9.1
INFERENCE_EXTENSION=v1.5.0
CLUSTER=epp
PORT=${PORT:-8080}

here=$(cd "$(dirname "$0")" && pwd)
root=$here/../..
# The cluster has a kubeconfig of its own, so nothing here can touch another cluster.
export KUBECONFIG=$root/.cache/kind/kubeconfig

die() {
    echo "kind.sh: $*" >&2
    exit 1
}

need() {
    for tool; do
        command -v "$tool" >/dev/null || die "install $tool first"
    done
}

create_cluster() {
    need docker kind kubectl helm curl
    mkdir -p "$(dirname "$KUBECONFIG")"
    kind get clusters | grep -qx "$CLUSTER" || kind create cluster --name "$CLUSTER" --wait 5m
    kind export kubeconfig --name "$CLUSTER"
    docker build --tag epp:kind "$root"
    kind load docker-image epp:kind --name "$CLUSTER"
    helm upgrade --install eg oci://docker.io/envoyproxy/gateway-helm --version "$ENVOY_GATEWAY" \
        --namespace envoy-gateway-system --create-namespace --wait
    kubectl apply --server-side -f \
        "https://github.com/kubernetes-sigs/gateway-api-inference-extension/releases/download/$INFERENCE_EXTENSION/v1-manifests.yaml"
    kubectl wait --for=condition=Established crd/inferencepools.inference.networking.k8s.io
    kubectl apply -f "$here/gateway.yaml" -f "$here/proxy.yaml" -f "$here/model-servers.yaml"
    kubectl patch gateway inference-gateway --type=merge --patch \
        '{"spec": {"infrastructure": {"parametersRef": {"group": "gateway.envoyproxy.io", "kind": "EnvoyProxy", "name": "inference"}}}}'
    kubectl rollout status deployment/simulated --timeout=5m
}

install_chart() {
    helm upgrade --install my-pool "$root/charts/epp" --values "$here/values.yaml" --wait "$@"
}

# Forwards $PORT to the gateway until this script ends. kind has no load balancer.
forward() {
    local proxy=(--namespace envoy-gateway-system --selector gateway.envoyproxy.io/owning-gateway-name=inference-gateway)
    local deployment=
    for _ in $(seq 120); do
        deployment=$(kubectl get deployment "${proxy[@]}" --output name)
        [[ -z $deployment ]] || break
        sleep 1
    done
    [[ -n $deployment ]] || die "Envoy Gateway made no proxy; see: kubectl describe gateway inference-gateway"
    kubectl rollout status --namespace envoy-gateway-system "$deployment" --timeout=5m
    kubectl port-forward --namespace envoy-gateway-system "$(kubectl get service "${proxy[@]}" --output name)" \
        "$PORT:80" >/dev/null &
    forwarder=$!
    trap 'kill "$forwarder" 2>/dev/null || true' EXIT
}

# Takes the prompt, the number of tokens, and any more arguments for curl.
complete_prompt() {
    printf '{"model": "simulated", "prompt": "%s", "max_tokens": %d, "stream": true}' "$1" "$2" |
        curl --silent --show-error --fail --max-time 60 "http://127.0.0.1:$PORT/v1/completions" \
            --header 'content-type: application/json' --data-binary @- "${@:3}"
}

# The route and its policies take a moment to reach the proxy. Only the picker refuses a broken body in these words.
await_picker() {
    for _ in $(seq 120); do
        [[ $(curl --silent --max-time 5 "http://127.0.0.1:$PORT/v1/completions" --data '{"prompt":') != *"not valid JSON"* ]] ||
            return 0
        sleep 1
    done
    die "the gateway does not reach the picker; see: kubectl describe httproute,envoyextensionpolicy my-pool-epp"
}

request() {
    forward
    await_picker
    complete_prompt "Hello" 8
}

laptop() {
    # Docker Desktop passes this name to the host's loopback. On Linux the host is the gateway of kind's network.
    local address bind=127.0.0.1
    address=$(docker exec "$CLUSTER-control-plane" getent ahostsv4 host.docker.internal | awk 'NR == 1 {print $1}') || true
    if [[ -z $address ]]; then
        address=$(docker inspect "$CLUSTER-control-plane" --format '{{.NetworkSettings.Networks.kind.Gateway}}')
        bind=$address
    fi
    install_chart --set "externalPicker=$address" --set state.valkey.enabled=false
    echo "The gateway now calls $address:9002. From another terminal: $0 request"
    exec epp --pool my-pool --bind-address "$bind" --secure-serving=false --response-bodies=false "$@"
}

# Streams answers until the file $1 exists. A failure or a cut stream ends it with an error.
stream_until() {
    until [[ -e $1 ]]; do
        [[ $(complete_prompt "Request $RANDOM" 100) == *"data: [DONE]"* ]] || return 1
    done
}

check() {
    forward
    await_picker
    echo "A 200 KB prompt"
    [[ $(complete_prompt "$(printf '%0200000d' 0)" 1) == *"data: [DONE]"* ]] || die "a large prompt failed"

    echo "A rolling restart under load"
    local finished old
    clients=()
    finished=$(mktemp -d)/finished
    for _ in 1 2 3 4; do
        stream_until "$finished" &
        clients+=($!)
    done
    trap 'kill "$forwarder" "${clients[@]}" 2>/dev/null || true' EXIT
    old=$(kubectl get pods --selector app.kubernetes.io/name=epp --output name)
    kubectl rollout restart deployment/my-pool-epp
    kubectl rollout status deployment/my-pool-epp --timeout=5m
    for pod in $old; do
        kubectl wait --for=delete "$pod" --timeout=3m
    done
    touch "$finished"
    for client in "${clients[@]}"; do
        wait "$client" || die "a request failed during the restart"
    done
    echo "Passed"
}

case ${1:-} in
up)
    create_cluster
    install_chart
    request
    ;;
laptop)
    need epp
    create_cluster
    laptop "${@:2}"
    ;;
request) request ;;
check) check ;;
down) kind delete cluster --name "$CLUSTER" ;;
*) die "usage: $0 up | laptop [EPP FLAGS] | request | check | down" ;;
esac
