"""Passing a request for /JOB/PATH to that job's server as /PATH, and the answer back as it comes."""

import asyncio
import errno
import hmac
import os
import resource
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from cumulus.errors import CumulusError
from cumulus.storage.home import Home
from cumulus_scheduler.gateway.keys import api_key
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.supervision.endpoints import find_endpoint

# These describe one connection, not the message (RFC 9110, 7.6.1), or are answered here.
_NOT_FORWARDED = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade", "host", "expect"),
}
_LARGEST_MESSAGE_BYTES = 64 * 2**20
_OWN_DESCRIPTORS = 32
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)

_WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


@asynccontextmanager
async def serving(home: Home, listener: socket.socket) -> AsyncIterator[None]:
    async with aiohttp.ClientSession(
        # A new connection each time: a kept one could be closed by the server just as a request is sent.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    ) as session:
        # Cancellation closes the connection to the job, which can then stop generating for a caller who has left.
        server = web.Server(_Proxy(home, session).handle, handler_cancellation=True, auto_decompress=False)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        try:
            yield
        finally:
            await runner.cleanup()


class _Proxy:
    def __init__(self, home: Home, session: aiohttp.ClientSession) -> None:
        self._home, self._session = home, session
        self._open_requests = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # Each request holds two descriptors. A third is left for callers who are idle, or are being refused.
        most = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS) // 3
        self._open_requests += 1
        try:
            return await self._answer(request) if self._open_requests <= most else _overloaded()
        except OSError as error:
            if error.errno not in _OUT_OF_DESCRIPTORS:
                raise
            return _overloaded()
        finally:
            self._open_requests -= 1

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        job_id, _, path = request.rel_url.raw_path.removeprefix("/").partition("/")
        folder, environment = None, dict(os.environ)
        with suppress(CumulusError):
            candidate = JobFolder.of(self._home, job_id)
            folder, environment = candidate, candidate.environment()
        headers = _forwardable(request.headers)
        if not _take_key(headers, api_key(self._home, environment)):
            message = "Send the API key as 'X-API-Key: KEY' or as 'Authorization: Bearer KEY'."
            return _refusal(401, message, {"WWW-Authenticate": "Bearer"})
        if folder is None:
            return _refusal(404, "There is no such job. `cumulus tunnel JOB` prints a job's URL.")
        if (endpoint := find_endpoint(folder)) is None or endpoint.host is None:
            message = f"Job {job_id} is not serving now. `cumulus status {job_id}` says why."
            return _refusal(503, message, {"Retry-After": "5"})

        query = request.rel_url.raw_query_string
        origin = URL.build(scheme="http", host=endpoint.host, port=endpoint.port)
        target = URL(f"{origin}/{path}{'?' if query else ''}{query}", encoded=True)
        prefix = f"{headers.get('X-Forwarded-Prefix', '').rstrip('/')}/{job_id}"
        headers["X-Forwarded-Prefix"] = prefix
        try:
            if request.headers.get("Upgrade", "").lower() == "websocket":
                return await self._relay_messages(request, target, headers)
            return await self._relay(request, target, headers, prefix)
        except aiohttp.WSServerHandshakeError as error:
            return _refusal(error.status if error.status >= 400 else 502, f"Job {job_id} refused the WebSocket.")
        except (aiohttp.ClientError, OSError) as error:
            if getattr(error, "errno", None) in _OUT_OF_DESCRIPTORS:
                return _overloaded()
            return _refusal(502, f"Job {job_id} did not answer ({type(error).__name__}).")

    async def _relay(
        self, request: web.BaseRequest, target: URL, headers: CIMultiDict[str], prefix: str
    ) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # Or aiohttp takes the answer for begun.
        body = request.content if request.body_exists else None
        async with self._session.request(
            request.method, target, headers=headers, data=body, allow_redirects=False
        ) as answer:
            response = web.StreamResponse(status=answer.status, headers=_forwardable(answer.headers))
            if location := answer.headers.get("Location"):
                response.headers["Location"] = _under(prefix, location, target)
            await response.prepare(request)
            try:
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
            except (aiohttp.ClientError, OSError):
                # An orderly end would pass half an answer off as a whole one.
                if request.transport is not None:
                    request.transport.close()
            return response

    async def _relay_messages(
        self, request: web.BaseRequest, target: URL, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        offered = [name.strip() for name in headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]
        own = [(name, value) for name, value in headers.items() if not name.lower().startswith("sec-websocket-")]
        async with self._session.ws_connect(
            target, headers=own, protocols=offered, max_msg_size=_LARGEST_MESSAGE_BYTES
        ) as job:
            agreed = [job.protocol] if job.protocol else []
            caller = web.WebSocketResponse(protocols=agreed, max_msg_size=_LARGEST_MESSAGE_BYTES)
            await caller.prepare(request)
            await asyncio.gather(_pump(caller, job), _pump(job, caller))
            return caller


async def _pump(source: _WebSocket, sink: _WebSocket) -> None:
    with suppress(ConnectionError):
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    code = source.close_code
    # The code for a broken connection may not be sent.
    await sink.close(code=aiohttp.WSCloseCode.GOING_AWAY if code == 1006 else code or aiohttp.WSCloseCode.OK)


def _forwardable(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    dropped = _NOT_FORWARDED | {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def _take_key(headers: CIMultiDict[str], key: str) -> bool:
    """Remove each header that has the key, and say whether any did. The other may be the server's own login."""
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    offers = {"X-API-Key": headers.get("X-API-Key", ""), "Authorization": token if scheme.lower() == "bearer" else ""}
    right = [
        name for name, offer in offers.items() if hmac.compare_digest(os.fsencode(offer.strip()), os.fsencode(key))
    ]
    for name in right:
        del headers[name]
    return bool(right)


def _under(prefix: str, location: str, target: URL) -> str:
    """A redirect to the server's own address must lead back through the gateway."""
    if location.startswith(f"{target.origin()}/"):
        location = location.removeprefix(str(target.origin()))
    is_rooted = location.startswith("/") and not location.startswith(("//", f"{prefix}/"))
    return prefix + location if is_rooted else location


def _overloaded() -> web.Response:
    refusal = _refusal(503, "The gateway has too many open requests. Try again soon.", {"Retry-After": "1"})
    refusal.force_close()
    return refusal


def _refusal(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)
