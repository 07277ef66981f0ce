"""The public API, in front of prefill and decode workers.

python -m serving.gateway --prefill http://HOST:PORT --decode http://HOST:PORT
"""

from absl import flags as absl_flags

from serving import flags, http
from serving.api.app import Gateway, GatewayConfig
from serving.metrics import Metrics

PREFILL = absl_flags.DEFINE_multi_string("prefill", [], "A prefill worker's URL, as decode workers reach it; repeats.")
DECODE = absl_flags.DEFINE_multi_string("decode", [], "A decode worker's URL; repeats.")
absl_flags.adopt_module_key_flags(flags)


def main() -> None:
    keys = tuple(flags.api_keys())
    config = GatewayConfig(flags.MODEL_PATH.value, tuple(PREFILL.value), tuple(DECODE.value), keys, flags.worker_key())
    with http.listen(flags.HOST.value, flags.PORT.value, keys, "--api_key") as sock:
        http.run(Gateway(config, Metrics()).run(sock))


if __name__ == "__main__":
    flags.start(main)
