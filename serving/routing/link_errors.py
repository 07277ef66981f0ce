"""How the connection to a worker fails. A worker's own errors are plain `RequestError`s."""

from serving.errors import RequestError


class LinkError(RequestError):
    """No usable reply came from a worker. The message names the worker."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message)


class Unreachable(LinkError):
    """No connection could be made."""


class TimedOut(LinkError):
    """A call that should be quick was not answered in time."""


def broke_off(worker_name: str) -> LinkError:
    return LinkError(f"{worker_name} broke off its reply")
