"""Static files, compressed once and cached for good under a URL that changes with their content."""

import functools
import gzip
import hashlib
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_STATIC = Path(__file__).with_name("static")
_PARTS: dict[str, list[Traversable]] = {
    **{path.name: [path] for path in _STATIC.iterdir()},
    "base.js": [_STATIC / f"{name}.js" for name in ("charts", "place", "panels", "navigation", "controls")],
    "base.css": [_STATIC / f"{name}.css" for name in ("frame", "panels")],
    "plotly.min.js": [files("plotly") / "package_data" / "plotly.min.js"],
}
"""What every page needs comes as one script and one style sheet."""

router = APIRouter()


def _content(name: str) -> bytes:
    return b"".join(part.read_bytes() for part in _PARTS[name])


@functools.cache
def _version(name: str) -> str:
    return hashlib.sha256(_content(name)).hexdigest()[:12]


@functools.cache
def _compressed(name: str) -> bytes:
    return gzip.compress(_content(name), 6)


def url(name: str) -> str:
    return f"/static/{name}?v={_version(name)}"


@router.get("/static/{name}")
def static_file(request: Request, name: str, v: str = "") -> Response:
    if name not in _PARTS:
        raise HTTPException(404, "there is no such file")
    lifetime = "public, max-age=31536000, immutable" if v == _version(name) else "no-cache"
    headers = {"Cache-Control": lifetime, "Vary": "Accept-Encoding"}
    media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(_compressed(name), headers=headers | {"Content-Encoding": "gzip"}, media_type=media_type)
    return Response(_content(name), headers=headers, media_type=media_type)
