"""Plans a worker on a TPU slice, from the model's config alone.

    python -m experiments.plan --model_path zai-org/GLM-5.2-FP8 --chip v7x --chips 8

It takes the workers' own flags, such as --context_length, --tp_size and --hicache_ratio.
"""

from pathlib import Path
from typing import Any

from absl import flags

from experiments import report
from experiments.capacity import ROLES, Slice, plan_role
from experiments.chips import CHIPS
from glm_jax.checkpoint.load import read_config
from glm_jax.errors import SetupError
from serving.worker import launch

SHOWN_CONTEXTS = (8192, 131072)


def describe(plan: dict[str, Any]) -> str:
    lines = [
        f"{plan['chips']} {plan['chip']} chips a worker: {plan['devices']} devices on {plan['hosts']} host(s)"
    ]
    for role in ROLES:
        p = plan[role]
        axis = "cp_size" if role == "prefill" else "dp_size"
        weights, cache, total = (
            p[f"{name}_bytes_per_device"] / 1e9 for name in ("weight", "cache", "total")
        )
        lines += [
            f"\n{role}: --{axis} {p[axis]} --tp_size {p['tp_size']}",
            f"  a device     {weights:.1f} GB of weights, {cache:.1f} GB of cache, {total:.1f} GB in all",
            f"  context      up to {p['context_length']:,} tokens",
        ]
        contexts = p["context_length_by_tp_size"]
        best_tp = max(contexts, key=contexts.get)
        if contexts[best_tp] > p["context_length"]:
            lines[-1] += f"; --tp_size {best_tp} has the longest, {contexts[best_tp]:,}"
        if role == "prefill":
            split = p["cached_tokens_with_layer_split"]
            replicated = p["cached_tokens_without_layer_split"]
            host = p["host_bytes_per_host"] / 1e9
            lines += [
                f"  cached       {split:,} tokens with LayerSplit, {replicated:,} without",
                f"  host memory  {host:.1f} GB a host, for {p['host_cached_tokens']:,} tokens",
            ]
        else:
            lines.append(f"  cached       {p['cached_tokens']:,} tokens over all ranks")
        lines += [
            f"  estimate     at context {b['context']:,}: at most {b['tokens_per_second']:,.0f} tokens/s, at least "
            f"{b['seconds_per_step'] * 1e3:.1f} ms a step of {b['tokens_per_step']} ({b['bound_by']}-bound)"
            for b in p["roofline_estimates"]
            if b["context"] in {min(context, p["context_length"]) for context in SHOWN_CONTEXTS}
        ]
    return "\n".join(
        [
            *lines,
            "\nEstimates are roofline bounds from peak rates. None of this was measured on a TPU.",
        ]
    )


def plot(plan: dict[str, Any]) -> Any:
    figure = report.figure(3)
    memory, *speeds = figure.axes
    figure.suptitle(f"{plan['model_path']} on {plan['chips']} {plan['chip']} chips a worker")
    for name, label in (
        ("total", "scratch and working room"),
        ("cache", "cache"),
        ("weight", "weights"),
    ):
        below = [plan[role]["weight_bytes_per_device"] / 1e9 * (name == "cache") for role in ROLES]
        memory.bar(
            ROLES,
            [plan[role][f"{name}_bytes_per_device"] / 1e9 for role in ROLES],
            bottom=below,
            label=label,
        )
    memory.set(ylabel="GB a device", title="Memory")
    memory.legend(loc="lower center")
    for axes, role in zip(speeds, ROLES, strict=True):
        bounds = plan[role]["roofline_estimates"]
        axes.semilogx(
            [b["context"] for b in bounds], [b["tokens_per_second"] for b in bounds], "o-"
        )
        axes.set(
            xlabel="context (tokens)",
            ylabel="tokens/s at most",
            title=f"{role}: roofline estimate",
            ylim=0,
        )
    return figure


def define_flags() -> None:
    flags.DEFINE_enum("chip", None, list(CHIPS), "The kind of TPU.", required=True)
    flags.DEFINE_integer("chips", None, "Chips in one worker's slice.", 1, 16384, required=True)


def given_tp() -> int | None:
    if launch.CP_SIZE.value or launch.DP_SIZE.value:
        raise SetupError(
            "a mesh covers its slice, so --cp_size and --dp_size follow from --chips and --tp_size"
        )
    return launch.TP_SIZE.value if launch.TP_SIZE.present else None


def main(folder: Path) -> None:
    worker = launch.worker_config((), "")
    name = flags.FLAGS.chip
    tp = given_tp()
    config = read_config(worker.model_path, worker.dtype)
    where = Slice(CHIPS[name], flags.FLAGS.chips, worker.kernels)
    plan = {"model_path": worker.model_path, "chip": name, "chips": where.chips}
    plan |= {"devices": where.devices, "hosts": where.hosts}
    plan |= {role: plan_role(role, config, where, worker.options, tp) for role in ROLES}
    print(describe(plan))
    report.save(folder, "plan", plan, plot(plan))


if __name__ == "__main__":
    define_flags()
    report.start(main)
