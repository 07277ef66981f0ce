"""How a request or a worker fails."""


class WorkerError(Exception):
    """A worker that cannot go on. The message is one line and names the cause."""


class RequestError(Exception):
    """A request that gets no result. 400 is the caller's to fix; 503 may succeed when sent again."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


def invalid(message: str) -> RequestError:
    return RequestError(400, message)


def unavailable(message: str) -> RequestError:
    return RequestError(503, message)


def not_finite() -> RequestError:
    return RequestError(500, "the model's logits are not finite")


def too_long(tokens: int, maximum: int) -> RequestError:
    """Coding agents compact their history when they see exactly this wording."""
    return invalid(f"prompt is too long: {tokens} tokens > {maximum} maximum")
