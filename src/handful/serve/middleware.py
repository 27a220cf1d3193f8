"""Rejects cross-site requests, unknown host names and oversized uploads."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_BYTES = 64 * 2**20
_TOO_LARGE_MESSAGE = f"A request may hold at most {MAX_UPLOAD_BYTES // 2**20} MiB."
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    """Accepts loopback hosts and `allowed_hosts`, and with `is_public` any IP address too."""

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] = (), is_public: bool = False) -> None:
        self.app, self.allowed_hosts, self.is_public = app, set(map(str.lower, allowed_hosts)), is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > MAX_UPLOAD_BYTES:
                raise HTTPException(413, _TOO_LARGE_MESSAGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        error = self._validate_request(scope)
        app = JSONResponse({"error": error.detail}, error.status_code) if error else self.app
        await app(scope, receive_within_limit, send_with_headers)

    def is_allowed_host(self, host: str) -> bool:
        """Names must be listed, because of DNS rebinding. An IP address cannot be rebound."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        is_address = _parse_address(name) is not None
        return is_loopback(name) or name in self.allowed_hosts or (self.is_public and is_address)

    def _validate_request(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self.is_allowed_host(host):
            return HTTPException(
                403, "This server does not answer to that host name. Start it with --allow-host NAME."
            )
        is_navigation = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
        is_cross_site = headers.get("sec-fetch-site", "none") not in {"none", "same-origin"}
        is_cross_origin = headers.get("origin") not in {None, f"http://{host}", f"https://{host}"}
        if is_cross_origin or (is_cross_site and not is_navigation):
            return HTTPException(403, "This server takes no requests from other sites' pages.")
        content_length = headers.get("content-length", "")
        if content_length.isdecimal() and int(content_length) > MAX_UPLOAD_BYTES:
            return HTTPException(413, _TOO_LARGE_MESSAGE)
        return None


def is_loopback(host: str) -> bool:
    address = _parse_address(host)
    return address.is_loopback if address else host == "localhost"


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
