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

    if answers is None:
        library = f'<script nonce="{nonce}" src="plotly.js"></script>'
    else:
        library = script(chart_library().read_text("utf-8"))
    stored = to_json(answers).replace("<", "\\u003c")
    first, *others = map(_static, _SCRIPTS)
    # The first question goes out while the library is still being parsed.
    scripts = script(f"const STORED = {stored};\n{first}") + library + script("\n".join(others))
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; "
        f"img-src data: blob:; connect-src {'self' if answers is None else 'none'!r}"
    )
    page = _static("page.html").replace("{policy}", policy).replace("{style}", _static("page.css"))
    return page.replace("{scripts}", scripts)


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text("utf-8")
