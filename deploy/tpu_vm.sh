#!/usr/bin/env bash
# Prefill and decode on two slices of plain TPU VMs, with the gateway on prefill's first host. Not yet run on a TPU.
# docs/deployment.md has the settings.
set -euo pipefail

: "${ZONE:?set ZONE}"
ROLES=(prefill decode)
COORDINATOR_PORT=8482  # JAX's own choice. 8476 is the TPU runtime's.

tpu() { gcloud compute tpus tpu-vm "$@" --zone "$ZONE"; }

addresses() { tpu describe "glm-$1" --format 'value[delimiter=" "](networkEndpoints[].ipAddress)'; }

# JAX's ports take no key, so only the slices may reach them. These rules come before the network's default ones.
allow_only_the_slices() {
  local rule=(--network "${NETWORK:-default}" --target-tags glm-jax)
  gcloud compute firewall-rules create glm-jax-slices "${rule[@]}" --priority 900 --allow all --source-tags glm-jax
  gcloud compute firewall-rules create glm-jax-clients "${rule[@]}" --priority 900 --allow tcp:22,tcp:30000 \
    --source-ranges "$CLIENT_RANGES"
  gcloud compute firewall-rules create glm-jax-others "${rule[@]}" --priority 910 --action deny --rules all
}

# Arguments: slice.
pull() {
  tpu ssh "glm-$1" --worker all --command "sudo gcloud auth configure-docker --quiet ${IMAGE%%/*} &&
    sudo docker pull $IMAGE"
}

# Arguments: slice, host, module.
stop() { tpu ssh "glm-$1" --worker "$2" --command "sudo docker stop --time 330 $3 && sudo docker rm $3 || true"; }

# Arguments: slice, host, module, its flags. The keys go through standard input, to stay out of process lists.
run() {
  local slice=$1 host=$2 module=$3 flags
  shift 3
  flags=$(printf ' %q' "--model_path=$MODEL_PATH" --host=0.0.0.0 "$@")
  printf '%s\n' "GLM_JAX_API_KEY=$GLM_JAX_API_KEY" "GLM_JAX_WORKER_API_KEY=$GLM_JAX_WORKER_API_KEY" \
    "GLM_JAX_ADMIN_API_KEY=${GLM_JAX_ADMIN_API_KEY:-}" |
    tpu ssh "glm-$slice" --worker "$host" --command "umask 077 && cat > glm-jax.env &&
      sudo docker run --detach --name $module --restart unless-stopped --privileged --network host \
        --ulimit memlock=-1 --env-file glm-jax.env --volume glm-jax:/root/.cache $IMAGE $module$flags"
}

start_worker() {
  local role=$1 hosts rank job jobs=()
  shift
  read -ra hosts <<<"$(addresses "$role")"
  : "${hosts[0]:?found no hosts of glm-$role}"
  for rank in "${!hosts[@]}"; do
    run "$role" "$rank" "serving.$role" "--nnodes=${#hosts[@]}" "--node_rank=$rank" \
      "--dist_init_addr=${hosts[0]}:$COORDINATOR_PORT" "--transfer_host=${hosts[rank]}" "$@" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done  # One by one, because a bare `wait` hides failures.
  leader=${hosts[0]}
}

# Arguments: slice, its accelerator type.
create_slice() {
  tpu create "glm-$1" --accelerator-type "$2" --tags glm-jax \
    --version "${RUNTIME_VERSION:-v2-alpha-tpuv5}" --network "${NETWORK:-default}"
}

case ${1:-} in
  create)
    : "${CLIENT_RANGES:?set CLIENT_RANGES}"
    allow_only_the_slices
    create_slice prefill "${PREFILL_ACCELERATOR_TYPE:-${ACCELERATOR_TYPE:-v5p-32}}"
    create_slice decode "${DECODE_ACCELERATOR_TYPE:-${ACCELERATOR_TYPE:-v5p-32}}"
    ;;
  start)
    : "${IMAGE:?set IMAGE}" "${MODEL_PATH:?set MODEL_PATH}"
    : "${GLM_JAX_API_KEY:?set GLM_JAX_API_KEY}" "${GLM_JAX_WORKER_API_KEY:?set GLM_JAX_WORKER_API_KEY}"
    # A worker's hosts must start within 300 s of each other, so all that is slow comes first: pulling and draining.
    for role in "${ROLES[@]}"; do pull "$role"; done
    stop prefill 0 serving.gateway
    for role in "${ROLES[@]}"; do stop "$role" all "serving.$role"; done
    start_worker decode "--tp_size=${DECODE_TP_SIZE:-1}" "${@:2}"
    decode=$leader
    start_worker prefill "--tp_size=${PREFILL_TP_SIZE:-1}" "${@:2}"
    run prefill 0 serving.gateway "--prefill=http://$leader:30001" "--decode=http://$decode:30002"
    echo "The gateway answers at http://$leader:30000/health once both workers are ready."
    ;;
  delete)
    for role in "${ROLES[@]}"; do tpu delete "glm-$role"; done
    gcloud compute firewall-rules delete glm-jax-slices glm-jax-clients glm-jax-others
    ;;
  *)
    echo "usage: $0 create | start [WORKER_FLAG...] | delete" >&2
    exit 2
    ;;
esac
