"""What every request passes, whatever its route: it gets an id, shows a key, is admitted, and is logged."""

import contextlib
import hashlib
import hmac
import logging
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.datastructures import MutableHeaders, State
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.errors import RequestError, internal
from serving.intake import Intake

log = logging.getLogger(__name__)

type Shape = Callable[[RequestError], dict[str, Any]]

REQUEST_ID = "x-request-id"


class Guard:
    """Sets `id`, `key` and `is_admin` in `request.state`.

    The key is the one that passed, or "" where none is needed. With no keys at all, every caller is the admin.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        admin_key: str | None,
        intake: Intake,
        shapes: Mapping[str, Shape],
    ) -> None:
        self._app = app
        self._intake = intake
        self._shapes = shapes
        self._needs_key = bool(keys)
        self._admin_key = admin_key
        self._keys = {key: _digest(key) for key in (admin_key, *keys) if key}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        path = scope["path"]
        start = time.monotonic()
        status = None
        state = request.state
        given = request.headers.get(REQUEST_ID, "")
        state.id = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else uuid.uuid4().hex
        state.failure = None
        is_work = (
            request.method == "POST" and path != "/handoff"
        )  # Those messages belong to requests already taken.

        async def reply(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                closing = {"connection": "close"} if self._intake.draining and is_work else {}
                MutableHeaders(scope=message).update(
                    {REQUEST_ID: state.id, "request-id": state.id, **closing}
                )
            await send(message)

        try:
            state.key = "" if path == "/health" else self._authorize(request)
            state.is_admin = not self._keys or state.key == self._admin_key
            with self._intake.admit() if is_work else contextlib.nullcontext():
                await self._app(scope, receive, reply)
        except ClientDisconnect:
            status = 499
        except Exception as error:
            failure = note_failure(state, error)
            if status is None:
                shape = next(
                    shape for prefix, shape in self._shapes.items() if path.startswith(prefix)
                )
                headers = {"retry-after": "1"} if failure.status == 503 else None
                await JSONResponse(shape(failure), failure.status, headers)(scope, receive, reply)
        if is_work:
            # The message of a 4xx may quote the request, and prompts stay out of logs.
            cause = (
                f": {state.failure.message}"
                if state.failure and state.failure.status >= 500
                else ""
            )
            level = logging.WARNING if cause else logging.INFO
            log.log(
                level,
                "[%s] POST %.80r %s in %.2f s%s",
                state.id,
                path,
                status,
                time.monotonic() - start,
                cause,
            )

    def _authorize(self, request: Request) -> str:
        """Digests are compared, so that the time taken tells nothing of a key, not even its length."""
        headers = request.headers
        given = [
            _digest(headers.get("authorization", "").partition(" ")[2]),
            _digest(headers.get("x-api-key", "")),
        ]
        passed = [
            key
            for key, digest in self._keys.items()
            for other in given
            if hmac.compare_digest(digest, other)
        ]
        if self._needs_key and not passed:
            raise RequestError(401, "missing or wrong API key")
        return passed[0] if passed else ""


def note_failure(state: State, error: Exception) -> RequestError:
    """What the client is told of an error, which is also kept for the request's line in the log."""
    if not isinstance(error, RequestError):
        log.error("[%s] a bug", state.id, exc_info=error)
    state.failure = failure = error if isinstance(error, RequestError) else internal()
    return failure


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
