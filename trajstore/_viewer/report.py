"""The page with its answers in it: every frame's metrics, and a few frames' values."""

import itertools
import math
from pathlib import Path
from typing import Any

from trajstore._analysis import selection
from trajstore._base import progress as progress_bar
from trajstore._storage.location import Location
from trajstore._tools import outputs
from trajstore._viewer import page, pictures
from trajstore._viewer.answers import Answer
from trajstore._viewer.session import ViewerSession
from trajstore.errors import TrajstoreError

_FRAMES, _FINDINGS, _PAIRS = 6, 20, 24  # of one run, and of all runs
_TENSORS, _PICTURES, _PIXELS = 64, 400, 1 << 19  # the last two in all
_ROWS = 15_000  # of all diffs together
_AROUND = 12  # rows and columns on each side of the largest change
_Frame = tuple[str, int]  # a run's name, and a position


def write(session: ViewerSession, out: str, force: bool) -> int:
    """Write the report as one HTML file, and return its size in bytes."""
    location, sources = Location.of(out), list(map(Location.of, session.runs.files))
    for source in sources:
        outputs.refuse_same(source, location)
    with outputs.staged_file(location, force, sources) as staged:
        return Path(staged).write_bytes(page.render(_Report(session).contents()).encode())


class _Report:
    def __init__(self, session: ViewerSession) -> None:
        self._session, self._asked = session, session.runs.asked_for()
        self._counts = {name: session.runs.by_name[name].count for name in self._asked}
        self._answers: list[tuple[list[str], Answer]] = []
        self._images: dict[str, int] = {}  # frame A's is the same in many pictures

    def _ask(self, question: str, **query: Any) -> Answer:
        try:
            return self._session.answer(question, query)
        except TrajstoreError as error:
            return {"error": str(error)}

    def _keep(self, question: str, **query: Any) -> Answer:
        found = self._ask(question, **query)
        self._answers.append(([question, *query.values()], found))
        return found

    def contents(self) -> Answer:
        table = self._ask("table", runs=self._asked) if self._asked else {}
        runs = [name for name in self._asked if self._counts[name]]
        findings, tensors, still = {}, {}, {}
        for name in progress_bar.if_slow(runs, len(runs), "runs", True, "run"):
            findings[name] = self._keep("survey", run=name).get("findings", [])[:_FINDINGS]
            listed = self._keep("tensors", run=name)
            tensors[name], still[name] = listed.get("tensors", []), set(listed.get("still", ()))
            self._keep("curves", run=name)
            self._keep("paths", runs=[name])
        together = self._ask("paths", runs=runs) if len(runs) > 1 else None
        pairs = self._pairs(runs, table, findings)
        each = min(_TENSORS, max(2, _PICTURES // (len(pairs) or 1)))
        held = {name: _some(tensors[name], still[name], each) for name in runs}
        for name in runs:
            found = (one["tensor"] for one in findings[name])
            self._add_timelines(name, tensors[name], {*held[name], *found})
        wanted = {
            (a, b): [name for one in own for name in (held[b[0]] if one is None else [one])]
            for (a, b), own in pairs.items()
        }
        count = sum(map(len, wanted.values()))
        pixels = min(*pictures.PIXELS, max(24, math.isqrt(_PIXELS // (count or 1))))
        shown = progress_bar.if_slow(wanted.items(), len(wanted), "values", True)
        stored = [
            self._pair(*pair, names, pixels, max(30, _ROWS // len(wanted))) for pair, names in shown
        ]
        overview = self._session.runs.overview()
        overview["runs"] = [one for one in overview["runs"] if one["asked"]]
        about = {"runs": overview, "table": table, "together": together, "answers": self._answers}
        return about | {"pairs": stored, "images": list(self._images)}

    def _pairs(
        self, runs: list[str], table: Answer, findings: dict[str, list[Answer]]
    ) -> dict[tuple[_Frame, _Frame], list[str | None]]:
        """Choose the pairs of frames to show, each with its tensors. None means the usual ones."""
        labels = {row["name"]: row["frame"] for row in table.get("rows", ())}
        pairs: dict[tuple[_Frame, _Frame], list[str | None]] = {}
        ends = []
        for name in runs:
            count, history = self._counts[name], self._session.runs.by_name[name].history
            best = None if labels.get(name) is None else history.find(labels[name])
            ends.append((name, count - 1 if best is None else best))
            some = selection.evenly(count, min(_FRAMES, _PAIRS // len(runs)))
            for position in sorted({*some, count - 1, ends[-1][1]}):
                pairs[(name, 0), (name, position)] = [None]
            for one in findings[name]:
                pair = (name, max(0, one["index"] - 1)), (name, one["index"])
                pairs.setdefault(pair, []).append(one["tensor"])
        values = {row["name"]: row["best"] for row in table.get("rows", ())}
        sign = -1 if table.get("mode") == "max" else 1
        judged = [end for end in ends if isinstance(values.get(end[0]), float)]
        leaders = sorted(judged, key=lambda end: sign * values[end[0]])[:2]
        across = [(ends[0], other) for other in ends[1:]]
        across += itertools.permutations(leaders, 2)
        return pairs | {pair: [None] for pair in across}

    def _add_timelines(self, run: str, tensors: list[Answer], names: set[str]) -> None:
        for one in (one for one in tensors if one["name"] in names):
            question = "scalar" if math.prod(one["shape"]) == 1 else "histogram"
            self._keep(question, run=run, tensor=one["name"])

    def _pair(self, a: _Frame, b: _Frame, names: list[str], pixels: int, most: int) -> Answer:
        difference = _largest(self._ask("difference", a=a, b=b), most)
        found = [
            (name, self._pictures(a=a, b=b, tensor=name, pixels=pixels))
            for name in dict.fromkeys(names)
        ]
        return {"a": a, "b": b, "difference": difference, "pictures": found}

    def _pictures(self, **query: Any) -> list[Answer]:
        """Draw the whole tensor, and a close-up of its largest change if it was scaled down."""
        found = [self._ask("picture", **query)]
        if (whole := found[0].get("whole")) and whole["items"] and found[0]["factors"] != [1, 1]:
            window = [*(at - _AROUND for at in whole["items"][0]["place"]), *[2 * _AROUND] * 2]
            found.append(self._ask("close-up", **query, window=window))
        return [one | {"images": self._shared(one.get("images", {}))} for one in found]

    def _shared(self, images: Answer) -> Answer:
        return {
            side: one | {"values": self._images.setdefault(one["values"], len(self._images))}
            for side, one in images.items()
        }


def _some(tensors: list[Answer], still: set[str], most: int) -> list[str]:
    """Pick evenly spaced tensors, and the first matrix that moved, which the page opens on."""
    matrices = [one["name"] for one in tensors if len(one["shape"]) > 1]
    first = sorted(matrices, key=still.__contains__)[:1]
    return [*first, *(tensors[i]["name"] for i in selection.evenly(len(tensors), most))]


def _largest(difference: Answer, most: int) -> Answer:
    def rank(row: Answer) -> float:
        found = row.get("relative", math.inf)
        return -math.inf if isinstance(found, str) else -found

    if len(rows := difference.get("rows", ())) <= most:
        return difference
    kept = set(map(id, sorted(rows, key=rank)[:most]))
    counts = {"all": len(rows), "moved": sum(bool(one.get("fate") or one["count"]) for one in rows)}
    return {"rows": [one for one in rows if id(one) in kept], "counts": counts}
