"""The estimated time that checksums take in a case."""

from experiments.cost.steps import StepEstimator
from serving.scheduler.checks import CHECK_INTERVAL, MOST_STEPS_OWED, TOKENS_PER_STEP
from sharding.arithmetic import ceil_div

# The medians of a coding agent's requests, in the traces that `experiments.replay` reads.
NEW_TOKENS = 948
REPLY_TOKENS = 243


def seconds_per_decode_step(estimator: StepEstimator, streams: int, context: int) -> float:
    """The step's own work on checksums, and its share of the checks between steps.

    Every draft is taken to be accepted, which makes requests come and go as fast as they can.
    """
    sizes = estimator.programs.sizes["decode"]
    requests_per_step = streams * (1 + sizes.drafts) / REPLY_TOKENS
    relabel = estimator.relabel(ceil_div(REPLY_TOKENS, sizes.layout.page_size)).seconds
    arrival = relabel + estimator.check("decode", min(NEW_TOKENS, context)).seconds
    whole_context = relabel + estimator.check("decode", context).seconds

    # A context is checked as a hit, as it grows and at its end, as far as the scheduler allows.
    most_checks = max(TOKENS_PER_STEP / context, 1 / MOST_STEPS_OWED)
    checks_per_step = min((2 + REPLY_TOKENS / CHECK_INTERVAL) * requests_per_step, most_checks)
    in_step = estimator.final_rows(streams).seconds
    return in_step + requests_per_step * arrival + checks_per_step * whole_context
