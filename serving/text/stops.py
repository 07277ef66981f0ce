"""Stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, except for what may still become a stop string, and ends it before the first one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        if self.matched:
            return ""
        text = self._held + piece
        # The stop that is complete first wins, so the result does not depend on how the text is split.
        if found := [
            (start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0
        ]:
            end, start = min(found)
            self.matched = text[start:end]
            self._held = ""
            return text[:start]
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = max(0, len(text) - len(stop))
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
