"""Keeping out the web pages that are open in the user's browser.

A browser lets any page post a form or open a WebSocket to this machine, and CORS only hides the reply. A page
can also point its own name at this machine (DNS rebinding). Its `Origin` then agrees with the `Host`, so the
`Host` has to be checked too.
"""

import logging
import re
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from stapes.config.server import ServerOptions
from stapes.errors import shown
from stapes.server.errors import refuse

log = logging.getLogger(__name__)

# No stranger can own these. The last is what containers call the machine that Docker Desktop runs on.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal")
# A page may try again without end, and must not fill the log.
_MAX_LOGGED_REFUSALS = 16


class OriginMiddleware:
    """Answers 403 to a request or WebSocket whose `Host` or `Origin` is not allowed."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._origins = options.cors.origins if options.cors else []
        self._proxies = {_without_default_port(host) for host in options.allowed_hosts}
        self._host_patterns = [*_LOCAL_NAMES, options.host.lower(), *map(_host_name, options.allowed_hosts)]
        listening = _ip_address(options.host)
        self._is_public = bool(options.keys or (listening and listening.is_unspecified))
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (reason := self._reason_to_refuse(scope)) is None:
            return await self._app(scope, receive, send)
        # A browser shows neither the page nor its user why a request was refused.
        if reason not in self._logged and len(self._logged) < _MAX_LOGGED_REFUSALS:
            self._logged.add(reason)
            log.warning("Refused a request: %s", reason)
        await refuse(HTTPException(403, reason), scope, receive, send)

    def _reason_to_refuse(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host"), headers.get("origin")
        if host and not self._is_allowed_host(host, scope):
            return (
                f"this server does not answer to the name {shown(host)}; if that is its own or its proxy's, "
                "list it in --allowed-hosts"
            )
        if origin is None or "*" in self._origins or origin in self._origins:
            return None
        if self._is_own_page(origin, headers, scope):
            return None
        return (
            f"pages from {shown(origin)} may not use this server; list the origin in --allowed-origins or, "
            "if it is the server's own page behind a proxy, the proxy's name in --allowed-hosts"
        )

    def _is_allowed_host(self, host: str, scope: Scope) -> bool:
        name = _host_name(host)
        # Rebinding needs a name, so any address will do.
        if _ip_address(name) or any(fnmatchcase(name, allowed) for allowed in self._host_patterns):
            return True
        if self._proxies:
            return False
        return self._is_public or not _came_over_loopback(scope)

    def _is_own_page(self, origin: str, headers: Headers, scope: Scope) -> bool:
        """Whether the origin is this server. Its scheme is not compared, as a proxy may have ended TLS."""
        scheme, _, authority = origin.partition("://")
        if scheme not in ("http", "https"):  # such as `null`, from a local file or a sandboxed frame
            return False
        # No page can set this header, and it holds whatever a proxy has done to `Host`. Browsers send it only
        # to HTTPS and to localhost, and some never for a WebSocket.
        if headers.get("sec-fetch-site") == "same-origin":
            return True
        own = [headers.get("host", ""), *self._proxies]
        forwarded = headers.get("x-forwarded-host", "").partition(",")[0].strip()
        if forwarded and self._is_allowed_host(forwarded, scope):
            own.append(forwarded)
        return _without_default_port(authority) in map(_without_default_port, own)


def _came_over_loopback(scope: Scope) -> bool:
    """Whether the connection's own address is a loopback one.

    The options cannot tell, since under a Ray Serve config only Ray knows where the server listens.
    """
    local = _ip_address(scope["server"][0]) if scope.get("server") else None
    if isinstance(local, IPv6Address):
        local = local.ipv4_mapped or local
    return local is not None and local.is_loopback


@lru_cache(maxsize=64)  # A server has few names, but a caller can send any number.
def _ip_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name.strip("[]"))
    except ValueError:
        return None


def _host_name(host: str) -> str:
    return re.sub(r":[0-9]*$", "", host).lower().removesuffix(".")


def _without_default_port(host: str) -> str:
    return re.sub(r":(80|443)$", "", host).lower()
