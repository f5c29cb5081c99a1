# shellcheck shell=bash
# Comes before a page's examples, and moves them from the default ports to free ones.
set -eo pipefail

stop_server() {
  if [ -n "$server" ]; then
    kill "$server"
    wait "$server"
  fi
}
trap stop_server EXIT

# `serve` takes the place of the server that runs, and returns once it is ready.
meitner() {
  if [ "$1" != serve ]; then
    "$BINARY" "$@"
    return
  fi
  stop_server
  : >~/banner
  "$BINARY" "$@" --listen 127.0.0.1:0 --api-listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 >~/banner &
  server=$!
  until grep -q '^  kubeconfig' ~/banner; do
    kill -0 "$server"
    sleep 0.02
  done
  router=$(sed -n 's|^  functions .*//||p' ~/banner)
}

curl() {
  command curl --silent --show-error --noproxy '*' --connect-to ":8888:$router" "$@"
}

# Without a kubeconfig, kubectl would try whatever listens on port 8080.
kubectl() {
  [[ -n $KUBECONFIG || $* = *--kubeconfig* ]] || { echo "kubectl has no kubeconfig" >&2 && return 1; }
  command kubectl "$@"
}

meitner serve
