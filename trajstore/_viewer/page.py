"""The page, put together from its few files."""

import json
import os
from importlib import resources
from typing import Any

from trajstore._base import text

_SCRIPTS = ["text", "address", "questions", "stored", "chart", "runs", "curves", "survey", "tree"]
_SCRIPTS += ["layout", "image", "pictures", "timeline", "difference", "app"]


def to_json(value: Any) -> str:
    return json.dumps(text.finite(value), separators=(",", ":"))


def render(answers: dict[str, Any] | None = None) -> str:
    """Return the page's HTML. With `answers` built in, it needs no server.

    Its content security policy lets only its own script run.
    """
    nonce, stored = os.urandom(16).hex(), to_json(answers).replace("<", "\\u003c")
    files = (_static(f"{name}.js") for name in _SCRIPTS)
    code = "\n".join(['"use strict";', f"const STORED = {stored};", *files])
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; "
        f"img-src data:; connect-src {'self' if answers is None else 'none'!r}"
    )
    page = _static("page.html").replace("{policy}", policy).replace("{style}", _static("page.css"))
    return page.replace("{script}", f'<script nonce="{nonce}">{code}</script>')


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text("utf-8")
