"""The page with its answers in it: every frame's metrics, and a few frames' values."""

from pathlib import Path
from typing import Any

from trajstore._analysis import selection
from trajstore._base import progress as progress_bar
from trajstore._tools import outputs
from trajstore._viewer import page, pictures
from trajstore._viewer.session import Session
from trajstore.errors import TrajstoreError

_FRAMES = 6
_TENSORS = 64
_VALUES = 1 << 20  # in all its pictures together


def write(session: Session, out: str, force: bool) -> int:
    """Returns its size."""
    outputs.refuse_same(session.name, out)
    page.chart_library()
    with outputs.staged(out, force) as staged:
        return Path(staged).write_bytes(page.render(_answers(session)).encode())


def _answers(session: Session) -> dict[str, Any]:
    def ask(question: str, **query: Any) -> dict[str, Any]:
        try:
            return session.answer(question, query)
        except TrajstoreError as error:
            return {"error": str(error)}

    answers: dict[str, Any] = {"survey": ask("survey")}  # first, since it finds all the tensors
    overview = session.answer("overview", {})
    count, tensors = len(overview["labels"]), overview["tensors"]
    answers["overview"] = overview | {"groups": [overview["group"]]}
    if not count:
        return answers
    answers["path"] = ask("path")
    findings = answers["survey"].get("findings", [])[:3]
    frames = sorted({*selection.evenly(count, _FRAMES), *(one["index"] for one in findings)})
    shown = {tensors[i]["name"] for i in selection.evenly(len(tensors), _TENSORS)}
    shown.update(one["tensor"] for one in findings)
    names = [one["name"] for one in tensors if one["name"] in shown]
    most = min(pictures.WINDOW, _VALUES // (len(frames) * len(names) or 1))
    answers |= {"frames": frames, "tensors": names, "histogram": [], "values": [], "difference": []}
    for name in progress_bar.if_slow(names, len(names), "histograms", True, "tensor"):
        answers["histogram"].append(ask("histogram", tensor=name))
    for at in progress_bar.if_slow(frames, len(frames), "values", True):
        answers["values"].append([ask("values", frame=at, tensor=one, most=most) for one in names])
        answers["difference"].append(ask("difference", a=0, b=at))
    return answers
