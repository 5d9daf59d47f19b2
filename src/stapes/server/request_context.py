"""What the middleware attaches to a request, for the code behind it to read."""

import hashlib
from contextvars import ContextVar

from starlette.requests import HTTPConnection, Request

from stapes.config.limits import Share

request_id: ContextVar[str] = ContextVar("request_id", default="")

SHARE_KEY, OWNER_KEY = "stapes.share", "stapes.owner"  # in the ASGI scope


def share_of(request: Request) -> Share:
    """The request's share of the memory budget. Only a POST has one."""
    share: Share = request.scope[SHARE_KEY]
    return share


def owner_for(key: bytes) -> str:
    """The digest under which a key's jobs are stored."""
    return hashlib.sha256(b"stapes jobs " + key).hexdigest()


def owner_of(request: HTTPConnection) -> str:
    """A digest of the request's API key. It is empty on a server without keys."""
    return str(request.scope.get(OWNER_KEY, ""))
