"""HTTP calls to a worker, from the gateway or from another worker."""

import functools
import io
import ssl
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager

import aiohttp
import httpx

# Far less than a worker's `IDLE_SECONDS`, so it never closes a connection that is about to be used.
REUSE_SECONDS = 15
LARGE_BODY_BYTES = 1 << 20  # A larger body is sent in pieces, so that it stalls no stream.


class WorkerCalls:
    """Keeps connections between calls. Leaving a reply unread closes its own, which is an abort.

    A request makes about six calls. With aiohttp each takes a fraction of httpx's CPU time.
    """

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self._session: aiohttp.ClientSession | None = None  # It needs a running event loop.

    def request(
        self,
        method: str,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        seconds: float | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """It raises a `TimeoutError` after `seconds`, or an `aiohttp.ClientError`."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, keepalive_timeout=REUSE_SECONDS, use_dns_cache=False
                ),
                headers=self._headers,
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("accept", "accept-encoding", "user-agent"),
            )
        return self._session.request(
            method,
            url,
            data=io.BytesIO(body) if body and len(body) > LARGE_BODY_BYTES else body,
            headers=headers,
            allow_redirects=False,
            ssl=_tls() if url.startswith("https:") else True,
            timeout=aiohttp.ClientTimeout(total=seconds),
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()


@functools.cache
def _tls() -> ssl.SSLContext:
    """All calls share it, because loading the certificates takes far longer than a call."""
    return httpx.create_ssl_context(trust_env=False)
