"""How a request or a worker fails."""

DRAINING = "this server is draining, and takes no new requests"
TOO_LONG, CORRUPT, NO_CACHE = "context_length_exceeded", "corrupt_cache", "no_cache"  # The codes of errors.


class WorkerError(Exception):
    """A worker that cannot go on. The message is one line and names the cause."""


class RequestError(Exception):
    """A request that gets no result. 400 is the caller's to fix; 503 may succeed when sent again."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param  # The field of the request that is at fault.


def invalid(message: str, param: str | None = None) -> RequestError:
    return RequestError(400, message, param=param)


def unavailable(message: str) -> RequestError:
    return RequestError(503, message)


def internal() -> RequestError:
    return RequestError(500, "internal error")


def corrupt() -> RequestError:
    return RequestError(
        503, "the request's cache was found corrupt and has been dropped; send the request again", CORRUPT
    )


def no_cache(message: str) -> RequestError:
    """Decode reports it, but the cause is more likely on prefill."""
    return RequestError(503, message, NO_CACHE)


def not_finite() -> RequestError:
    return RequestError(500, "the model's logits are not finite")


def too_long(tokens: int, maximum: int) -> RequestError:
    """Coding agents compact their history when they see exactly this wording."""
    return RequestError(400, f"prompt is too long: {tokens} tokens > {maximum} maximum", TOO_LONG)
