#!/usr/bin/env bash
# A deployment on plain TPU VMs. Not yet run on a TPU. docs/deployment.md has the settings.
#
# By default prefill and decode have a slice each, and the gateway runs on prefill's first host.
# With COLOCATE=1 there is one slice, and every host runs `serving --colocate`.
set -euo pipefail

: "${ZONE:?set ZONE}"
COORDINATOR_PORT=8482  # JAX's own choice. 8476 is the TPU runtime's.
ACCELERATOR_TYPE=${ACCELERATOR_TYPE:-v5p-32}
NETWORK=${NETWORK:-default}
COLOCATE=${COLOCATE:-0}

case $COLOCATE in
  0) SLICES=(prefill decode) ;;
  1) SLICES=(colocated) ;;
  *)
    echo "COLOCATE is $COLOCATE; it must be 0 or 1" >&2
    exit 2
    ;;
esac

tpu() { gcloud compute tpus tpu-vm "$@" --zone "$ZONE"; }

# Arguments: slice. Prints its hosts' addresses, by rank.
addresses() { tpu describe "glm-$1" --format 'value[delimiter=" "](networkEndpoints[].ipAddress)'; }

# JAX's ports take no key, so only the slices may reach them. These rules come before the
# network's default ones.
allow_only_the_slices() {
  local rule=(--network "$NETWORK" --target-tags glm-jax)
  gcloud compute firewall-rules create glm-jax-slices "${rule[@]}" --priority 900 \
    --allow all --source-tags glm-jax
  gcloud compute firewall-rules create glm-jax-clients "${rule[@]}" --priority 900 \
    --allow tcp:22,tcp:30000 --source-ranges "$CLIENT_RANGES"
  gcloud compute firewall-rules create glm-jax-others "${rule[@]}" --priority 910 \
    --action deny --rules all
}

# Arguments: slice, its accelerator type.
create_slice() {
  tpu create "glm-$1" --accelerator-type "$2" --tags glm-jax \
    --version "${RUNTIME_VERSION:-v2-alpha-tpuv5}" --network "$NETWORK"
}

# Arguments: slice.
pull_image() {
  tpu ssh "glm-$1" --worker all --command "sudo gcloud auth configure-docker --quiet ${IMAGE%%/*} &&
    sudo docker pull $IMAGE"
}

# Arguments: slice, host, module.
stop_container() {
  tpu ssh "glm-$1" --worker "$2" \
    --command "sudo docker stop --time 330 $3 && sudo docker rm $3 || true"
}

# Arguments: slice, host, module, its flags.
# The keys go through standard input, to stay out of process lists.
run_container() {
  local slice=$1 host=$2 module=$3 flags
  shift 3
  flags=$(printf ' %q' "--model_path=$MODEL_PATH" --host=0.0.0.0 "$@")
  printf '%s\n' "GLM_JAX_API_KEY=$GLM_JAX_API_KEY" \
    "GLM_JAX_WORKER_API_KEY=${GLM_JAX_WORKER_API_KEY:-}" \
    "GLM_JAX_ADMIN_API_KEY=${GLM_JAX_ADMIN_API_KEY:-}" |
    tpu ssh "glm-$slice" --worker "$host" --command "umask 077 && cat > glm-jax.env &&
      sudo docker run --detach --name $module --restart unless-stopped --privileged --network host \
        --ulimit memlock=-1 --env-file glm-jax.env --volume glm-jax:/root/.cache \
        $IMAGE $module$flags"
}

# Arguments: slice, module, its flags.
# Starts the module on all the slice's hosts at once, and sets `leader` to rank 0's address.
run_on_every_host() {
  local slice=$1 module=$2 hosts rank job jobs=()
  shift 2
  read -ra hosts <<<"$(addresses "$slice")"
  leader=${hosts[0]:?found no hosts of glm-$slice}
  for rank in "${!hosts[@]}"; do
    run_container "$slice" "$rank" "$module" "--nnodes=${#hosts[@]}" "--node_rank=$rank" \
      "--dist_init_addr=$leader:$COORDINATOR_PORT" "--transfer_host=${hosts[rank]}" "$@" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done  # One by one, because a bare `wait` hides failures.
}

# A slice's hosts must start within 300 s of each other. So both of the next two functions do all
# that is slow first: pulling the image and draining the old containers.

# Arguments: the workers' flags.
start_separate() {
  : "${GLM_JAX_WORKER_API_KEY:?set GLM_JAX_WORKER_API_KEY}"
  pull_image prefill
  pull_image decode
  stop_container prefill 0 serving.gateway
  stop_container prefill all serving.prefill
  stop_container decode all serving.decode
  run_on_every_host decode serving.decode ${DECODE_TP_SIZE:+"--tp_size=$DECODE_TP_SIZE"} "$@"
  local decode_leader=$leader
  run_on_every_host prefill serving.prefill ${PREFILL_TP_SIZE:+"--tp_size=$PREFILL_TP_SIZE"} "$@"
  run_container prefill 0 serving.gateway \
    "--prefill=http://$leader:30001" "--decode=http://$decode_leader:30002"
}

# Arguments: the server's flags.
start_colocated() {
  pull_image colocated
  stop_container colocated all serving
  run_on_every_host colocated serving --colocate ${TP_SIZE:+"--tp_size=$TP_SIZE"} "$@"
}

case ${1:-} in
  create)
    : "${CLIENT_RANGES:?set CLIENT_RANGES}"
    allow_only_the_slices
    if [[ $COLOCATE == 1 ]]; then
      create_slice colocated "$ACCELERATOR_TYPE"
    else
      create_slice prefill "${PREFILL_ACCELERATOR_TYPE:-$ACCELERATOR_TYPE}"
      create_slice decode "${DECODE_ACCELERATOR_TYPE:-$ACCELERATOR_TYPE}"
    fi
    ;;
  start)
    : "${IMAGE:?set IMAGE}" "${MODEL_PATH:?set MODEL_PATH}"
    : "${GLM_JAX_API_KEY:?set GLM_JAX_API_KEY}"
    if [[ $COLOCATE == 1 ]]; then
      start_colocated "${@:2}"
    else
      start_separate "${@:2}"
    fi
    echo "The gateway answers at http://$leader:30000/health once both roles are ready."
    ;;
  delete)
    for slice in "${SLICES[@]}"; do tpu delete "glm-$slice"; done
    gcloud compute firewall-rules delete glm-jax-slices glm-jax-clients glm-jax-others
    ;;
  *)
    echo "usage: [COLOCATE=1] $0 create | start [FLAG...] | delete" >&2
    exit 2
    ;;
esac
