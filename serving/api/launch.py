"""The gateway's flags."""

from absl import flags

from serving import flags as common
from serving.api.app import GatewayConfig

MAX_CONCURRENT = flags.DEFINE_integer(
    "max_concurrent_requests", GatewayConfig.max_concurrent_requests, "Requests at once; more get a 503.", 1
)
MAX_RETRIES = flags.DEFINE_integer(
    "max_retries", GatewayConfig.max_retries, "How often a request that has sent nothing may be run again.", 0
)


def gateway_config(prefill: tuple[str, ...], decode: tuple[str, ...], worker_key: str | None) -> GatewayConfig:
    return GatewayConfig(
        model_path=common.MODEL_PATH.value,
        prefill=prefill,
        decode=decode,
        api_keys=tuple(common.api_keys()),
        worker_key=worker_key,
        max_retries=MAX_RETRIES.value,
        max_concurrent_requests=MAX_CONCURRENT.value,
        drain_timeout=common.DRAIN_TIMEOUT.value,
    )
