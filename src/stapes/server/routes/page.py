"""The page at /, and its files."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

from stapes.server import openapi

_FOLDER = Path(__file__).parents[1] / "page"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_FILES = {
    "/" if path.suffix == ".html" else f"/page/{path.relative_to(_FOLDER)}": path
    for path in sorted(_FOLDER.rglob("*"))
    if path.suffix in _MEDIA_TYPES
}

# The browser itself then refuses to load anything from elsewhere, or to run a script that got into the page.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; media-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _file_endpoint(path: Path) -> Callable[[], Awaitable[Response]]:
    content = path.read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    return serve


# These routes ignore the query string, since links add tags to it.
router = APIRouter(tags=["Page"])
for _route, _path in PAGE_FILES.items():
    router.add_api_route(
        _route,
        _file_endpoint(_path),
        name=_path.name.replace(".", "_"),
        summary=_path.name,
        description="A file of the page on which recordings are transcribed and corrected.",
        openapi_extra=openapi.operation("The file.", openapi.text_content(_MEDIA_TYPES[_path.suffix])),
    )
