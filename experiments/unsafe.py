"""Parts with a guard taken out, to reproduce Z.ai's two races. No server flag reaches them."""

from glm_jax.config import INDEX
from kvstore.host_pool import LayerwiseLoad
from kvstore.layout import Part
from serving.scheduler.receiver import IncomingAttempt, Receiver, Write


class NoAnswer(Receiver):
    """Race 1: releases an aborted attempt's slots at once, before prefill says that it is safe."""

    def abort(self, attempt: IncomingAttempt) -> None:
        super().abort(attempt)
        self.end_quarantine(attempt)


class NoGeneration(Receiver):
    """Race 1: commits a parcel to its slots, whoever has them by now."""

    def may_write(self, write: Write) -> bool:
        return True


class NoAnswerNoGeneration(NoAnswer, NoGeneration):
    """Race 1 as Z.ai had it."""


class NoIndexWait(LayerwiseLoad):
    """Race 2: lets the indexer run before its keys have loaded.

    Keys that arrive too late are written at the end of the step.
    """

    look_ahead = 1 << 20

    def await_layer(self, part: Part, layer: int) -> None:
        local_layer = self.host_pool.pool.split.local_layer(layer)
        fetch = self.fetching.get((part, local_layer))
        if part.name != INDEX or (fetch and fetch.done()):
            super().await_layer(part, layer)
