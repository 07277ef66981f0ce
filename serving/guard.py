"""What every request goes through: it gets an id, shows a key, is admitted, and is logged."""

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

# Writes an error as one API's JSON.
type ErrorFormat = Callable[[RequestError], dict[str, Any]]

REQUEST_ID = "x-request-id"
CLIENT_HUNG_UP = 499  # The status that nginx logs for it.


class Guard:
    """ASGI middleware. It sets `id`, `key` and `is_admin` in `request.state`.

    The key is the one that the caller showed, or "" where none is needed. If the server has no keys
    at all, every caller is the admin.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        admin_key: str | None,
        intake: Intake,
        error_formats: Mapping[str, ErrorFormat],
    ) -> None:
        self._app = app
        self._intake = intake
        self._error_formats = error_formats
        self._needs_key = bool(keys)
        self._admin_key = admin_key
        self._key_digests = {key: _digest(key) for key in (admin_key, *keys) if key}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        request = Request(scope)
        path = scope["path"]
        state = request.state
        state.id = _request_id(request)
        state.failure = None
        # Hand-off messages are not new work: they belong to requests that were admitted before.
        is_work = request.method == "POST" and path != "/handoff"
        status = None

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers[REQUEST_ID] = state.id
                headers["request-id"] = state.id  # Anthropic's name for it.
                if is_work and self._intake.draining:
                    headers["connection"] = "close"
            await send(message)

        try:
            state.key = "" if path == "/health" else self._authorize(request)
            state.is_admin = not self._key_digests or state.key == self._admin_key
            admission = self._intake.admit() if is_work else contextlib.nullcontext()
            with admission:
                await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            status = CLIENT_HUNG_UP
        except Exception as error:
            failure = note_failure(state, error)
            if status is None:
                response = self._error_response(path, failure)
                await response(scope, receive, send_with_headers)
        if is_work:
            _log_request(state, path, status, time.monotonic() - start)

    def _authorize(self, request: Request) -> str:
        """It compares digests, so the time taken tells nothing about a key, not even its length."""
        _, _, bearer_token = request.headers.get("authorization", "").partition(" ")
        shown_digests = [_digest(bearer_token), _digest(request.headers.get("x-api-key", ""))]
        matching_keys = []
        for key, digest in self._key_digests.items():
            for shown_digest in shown_digests:
                if hmac.compare_digest(digest, shown_digest):
                    matching_keys.append(key)
        if matching_keys:
            return matching_keys[0]
        if self._needs_key:
            raise RequestError(401, "missing or wrong API key")
        return ""

    def _error_response(self, path: str, failure: RequestError) -> JSONResponse:
        prefix = next(prefix for prefix in self._error_formats if path.startswith(prefix))
        body = self._error_formats[prefix](failure)
        headers = {"retry-after": "1"} if failure.status == 503 else None
        return JSONResponse(body, failure.status, headers)


def note_failure(state: State, error: Exception) -> RequestError:
    """Returns what the client is told of an error, and keeps that for the request's log line."""
    if isinstance(error, RequestError):
        failure = error
    else:
        log.error("[%s] a bug", state.id, exc_info=error)
        failure = internal()
    state.failure = failure
    return failure


def _request_id(request: Request) -> str:
    """The caller's own id if it is safe to write in a log, or else a new one."""
    requested = request.headers.get(REQUEST_ID, "")
    if re.fullmatch(r"[\w.:-]{1,128}", requested, re.ASCII):
        return requested
    return uuid.uuid4().hex


def _log_request(state: State, path: str, status: int | None, seconds: float) -> None:
    level = logging.INFO
    cause = ""
    # The message of a 4xx is left out: it may quote the request, and prompts stay out of logs.
    if state.failure and state.failure.status >= 500:
        level = logging.WARNING
        cause = f": {state.failure.message}"
    log.log(level, "[%s] POST %.80r %s in %.2f s%s", state.id, path, status, seconds, cause)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
