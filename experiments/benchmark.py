"""This server, through its API, beside transformers on the same checkpoint and machine.

python -m experiments.benchmark --transformers_python ENV/bin/python
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from experiments import report, timing
from experiments.deployment import Client
from experiments.processes import Process

STEPS = 32
PEER = Path(__file__).parent / "peers" / "time_transformers.py"


def time_ours(model: str, length: int, folder: Path, **server_flags: Any) -> dict[str, float]:
    with Process("serving", folder / "server.log", model_path=model, port=0, **server_flags) as server:
        client = Client(server.ready())
        timing.time_request(client, timing.random_tokens(model, 0, 64), 2)
        times = timing.time_request(client, timing.random_tokens(model, 1, length), STEPS + 1)
    return {"prefill": length / times.first_token, "decode": times.decode_speed}


def time_transformers(python: str, model: str, dtype: str, length: int) -> dict[str, float]:
    return json.loads(subprocess.check_output([python, PEER, model, dtype, str(length), str(STEPS)]).splitlines()[-1])


def run(output: Path, quick: bool, python: str | None, **server_flags: Any) -> dict[str, Any]:
    length = timing.QUICK_PROMPT_TOKENS if quick else timing.PROMPT_TOKENS
    with tempfile.TemporaryDirectory() as folder:
        model = timing.checkpoint(Path(folder, "model"), quick)
        speeds = {"glm-jax bfloat16": time_ours(model, length, Path(folder), **server_flags)}
        for dtype in ("float32", "bfloat16") if python else ():
            speeds[f"transformers {dtype}"] = time_transformers(str(python), model, dtype, length)
    ours, *peers = speeds.values()
    results = {
        "machine": timing.machine(),
        "prompt_tokens": length,
        "tokens_per_second": speeds,
        "ratio_to_the_best_peer": {work: ours[work] / max(peer[work] for peer in peers) for work in ours if peers},
        "skipped": [] if python else ["transformers: --transformers_python was not given"],
    }
    figure = report.figure(2)
    for axes, work in zip(figure.axes, ours, strict=True):
        axes.bar_label(axes.barh(list(speeds), [speed[work] for speed in speeds.values()]), fmt="%.1f")
        axes.set(title=f"{work}, {length:,}-token prompt", xlabel="tokens/s")
    report.save(output, "benchmark", results, figure)
    return results


if __name__ == "__main__":
    PYTHON = flags.DEFINE_string("transformers_python", None, "An interpreter that has torch and transformers.")
    QUICK = flags.DEFINE_bool("quick", False, "A short prompt on the bundled model, to see that it runs.")
    report.start(lambda output: print(json.dumps(run(output, QUICK.value, PYTHON.value), indent=1)))
