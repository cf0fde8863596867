"""The page: its own few files, and the chart library that the plotly package ships."""

import importlib.util
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

from trajstore._base import text
from trajstore.errors import MissingPackageError

_SCRIPTS = ("questions.js", "charts.js", "images.js", "app.js")
PACKAGES = "plotly starlette uvicorn"


def chart_library() -> Path:
    found = importlib.util.find_spec("plotly")
    path = (
        Path(found.origin).parent / "package_data/plotly.min.js" if found and found.origin else None
    )
    if path is None or not path.is_file():
        raise MissingPackageError(f"the viewer needs plotly. Run: pip install {PACKAGES}")
    return path


def to_json(value: Any) -> str:
    return json.dumps(text.finite(value), separators=(",", ":"))


def render(answers: dict[str, Any] | None = None) -> str:
    """With `answers`, it needs no server. Only scripts that carry its nonce can run in it."""
    nonce = os.urandom(16).hex()

    def script(code: str) -> str:
        return f'<script nonce="{nonce}">{code}</script>'

    stored = to_json(answers).replace("<", "\\u003c")
    scripts = script("\n".join([f"const STORED = {stored};", *map(_static, _SCRIPTS)]))
    if answers is None:
        scripts = f'<link rel="preload" as="script" nonce="{nonce}" href="plotly.js">{scripts}'
    else:
        scripts = script(chart_library().read_text("utf-8")) + scripts
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; "
        f"img-src data: blob:; connect-src {'self' if answers is None else 'none'!r}"
    )
    page = _static("page.html").replace("{policy}", policy).replace("{style}", _static("page.css"))
    return page.replace("{scripts}", scripts)


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text("utf-8")
