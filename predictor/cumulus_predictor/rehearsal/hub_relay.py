"""The Hugging Face Hub as a rehearsal sees it: downloads are passed on, and nothing else is."""

import json
import shutil
import socket
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

_PATIENCE_SECONDS = 60
_OWN_HEADERS = {"host", "connection", "transfer-encoding", "keep-alive", "authorization"}


class HubRelay(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, endpoint: str) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.endpoint = listener, endpoint.rstrip("/")
        self.was_written_to = False

    @contextmanager
    def serving(self) -> Iterator["HubRelay"]:
        threading.Thread(target=self.serve_forever, args=(0.02,), name="hub relay", daemon=True).start()
        try:
            yield self
        finally:
            self.shutdown()
            self.server_close()

    def handle_error(self, *_: object) -> None:
        """A download breaks off when the rehearsal ends."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *details: Any) -> urllib.request.Request | None:
        """A file's hash and size are in the answer that points to its storage, so a HEAD request ends there."""
        is_same_host = urlsplit(details[-1]).netloc == request.host
        if request.get_method() == "HEAD" and not is_same_host:
            return None
        if (following := super().redirect_request(request, *details)) is not None:
            following.method = request.get_method()
            if is_same_host and (token := request.unredirected_hdrs.get("Authorization")):
                following.add_unredirected_header("Authorization", token)
        return following


class _Handler(BaseHTTPRequestHandler):
    server: HubRelay

    def do_GET(self) -> None:
        self._pass_on(None)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST" and self.path.startswith("/api/") and "/paths-info/" in self.path:  # It only asks.
            self._pass_on(body)
            return
        self.server.was_written_to = True
        if self.path == "/api/repos/create":  # Trainers do this before their first step.
            self._answer(HTTPStatus.OK, url=f"http://{self.headers['Host']}/rehearsal/not-created")
        else:
            self._answer(HTTPStatus.FORBIDDEN, error="A rehearsal may not write to the Hub.")

    do_PUT = do_PATCH = do_DELETE = do_POST

    def _pass_on(self, body: bytes | None) -> None:
        if not self.path.startswith("/"):
            self._answer(HTTPStatus.FORBIDDEN, error="A rehearsal may reach only the Hub.")
            return
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _OWN_HEADERS}
        request = urllib.request.Request(self.server.endpoint + self.path, body, headers, method=self.command)
        if token := self.headers["Authorization"]:
            request.add_unredirected_header("Authorization", token)
        try:
            response = urllib.request.build_opener(_Redirects).open(request, timeout=_PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        except (OSError, HTTPException):
            return  # With no answer at all, the Hub's client turns to its cache, as it does on an offline machine.
        with response, suppress(HTTPException):
            is_pointer = "Location" in response.headers and self.command == "HEAD"
            self.send_response_only(HTTPStatus.OK if is_pointer else response.status)
            for name, value in response.headers.items():
                if is_pointer and name.lower() == "content-length":
                    value = response.headers.get("X-Linked-Size", value)
                if name.lower() not in {*_OWN_HEADERS, "location"}:
                    self.send_header(name, value.replace(self.server.endpoint, f"http://{self.headers['Host']}"))
            self.end_headers()
            shutil.copyfileobj(response, self.wfile)

    def _answer(self, status: HTTPStatus, **fields: str) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())
