"""The simulation's stand-in for penalties and grammars.

Both depend on exactly which tokens are output. So a fake matcher is just the tokens that it has
read, its mask spells them, and every sample checks that they are the request's output so far.
"""

from serving.protocol.sampling import Constraint, Penalties
from serving.scheduler.commands import FirstMask

OPTIONS = {"constraint": Constraint("a grammar"), "penalties": Penalties(repetition=2)}


def first_mask(output):
    return FirstMask(bytes([255, *output]))


def check_sample(call, position, penalties, matcher):
    """`matcher` has the tokens that it has read, and the token at `position` is to be sampled."""
    request = call.engine_request
    if request.constraint is None:
        assert penalties is None and matcher is None
        return
    prompt_length = len(request.prompt) - request.num_resumed
    output = call.truth[prompt_length:position]
    assert list(matcher) == output, "a matcher has not read exactly the output"
    if penalties:
        assert list(penalties.output) == output
        assert set(penalties.prompt) == set(call.truth[:prompt_length])
