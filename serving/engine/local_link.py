"""The link between two roles in one engine."""

import asyncio
from collections.abc import Callable

from serving.protocol.messages import LOCAL


class LocalLink[Message]:
    """Delivers on the event loop's next turn, since a scheduler must not be called from within."""

    def __init__(self, deliver: Callable[[str, list[Message]], None]) -> None:
        self._deliver = deliver
        self._outbox: list[Message] = []

    def send(self, peer: str, message: Message) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages = self._outbox
        self._outbox = []
        self._deliver(LOCAL, messages)
