#!/bin/sh
# The image's defaults, which follow TGI's. The container's arguments are the launcher's flags.
set -eu

# A container's HOSTNAME is its own name, and a port can only be published if the server listens on every address.
if ! python -I -c 'import ipaddress, sys; ipaddress.ip_address(sys.argv[1])' "${HOSTNAME:-}" 2>/dev/null; then
    export HOSTNAME=0.0.0.0
fi

# Inference Endpoints mount the model here.
if [ -z "${MODEL_ID:-}" ] && [ -e /repository/config.json ]; then
    export MODEL_ID=/repository
fi

# SageMaker starts a container with this one argument, and calls it on this port.
if [ "${1:-}" = serve ]; then
    shift
    export PORT="${SAGEMAKER_BIND_TO_PORT:-8080}"
fi

# With a read-only root, or a user who has no home, caches still need somewhere to go.
[ -w "${TMPDIR:-/tmp}" ] || export TMPDIR=/dev/shm
[ -w "${HOME:-/nonexistent}" ] || export HOME="${TMPDIR:-/tmp}"
# In the volume, Triton's kernels are compiled once and not at every start.
if [ -z "${TRITON_HOME:-}" ] && [ -w /data ]; then
    export TRITON_HOME=/data
fi
# torch names a cache folder after the user, and fails for an id that has no name.
export USER="${USER:-text-gen}"

exec text-gen-launcher "$@"
