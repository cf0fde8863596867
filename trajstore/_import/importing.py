"""A folder of checkpoints into one history."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trajstore._adapters.replay import LoadOptions, Player
from trajstore._adapters.restore import Restorer
from trajstore._base import progress as progress_bar
from trajstore._base import text
from trajstore._base.fields import FrameFields
from trajstore._base.types import KERAS_STORE, WEIGHT, Snapshot, snapshot_digest, tensor_digests
from trajstore._history import checks, memory
from trajstore._history.frame import unwrap
from trajstore._history.requests import About
from trajstore._import import csv_log, discovery
from trajstore._import import order as ordering
from trajstore._import.discovery import Found
from trajstore._import.readback import ReadBack
from trajstore._storage import locations
from trajstore.errors import MissingPackageError, ModelError, UsageError
from trajstore.trajectory import Trajectory

PathName = str | os.PathLike[str]


@dataclass
class ImportReport:
    added: list[str] = field(default_factory=list)  # labels
    already_there: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # files that are no checkpoints
    source_bytes: int = 0
    archive_bytes: int = 0
    left_out_optimizer: bool = False


def import_checkpoints(
    sources: PathName | Iterable[PathName],
    out: PathName,
    *,
    group: str | None = None,
    metrics: PathName | None = None,
    order: str = "number",
    tolerance: float | None = None,
    model: Any = None,
    extra_classes: Any = None,
    progress: bool = False,
) -> ImportReport:
    """Append checkpoints (files, folders or patterns) to `out`, leaving out those that it has.

    `metrics` is a CSVLogger file. `order` is "number" (in the name), "given" or "time". `model`
    gives files of weights alone an architecture: each is loaded into it, and logged from there.
    """
    name = checks.file_name(out)
    given = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    found, strays = discovery.discover(map(checks.file_name, given), locations.locate(name))
    log = csv_log.read(Path(metrics)) if metrics else {}
    strays = [path for path in strays if not (metrics and path.samefile(metrics))]
    if order == "number" and any(ordering.is_numbered(one.name) for one in found):
        strays += [one.path for one in found if not ordering.is_numbered(one.name)]
        found = [one for one in found if ordering.is_numbered(one.name)]
    if strays:
        text.warn(
            f"skipped, as no numbered checkpoints: {text.listing(map(str, strays), most=40)}."
        )
    if not found:
        raise UsageError(f"{text.listing(map(str, given))}: no checkpoints ({discovery.KINDS}).")
    for one in found:
        if os.path.exists(name) and any(file.samefile(name) for file in one.files):
            raise UsageError(f"{name}: the output is one of the checkpoints.")
    _labelled(found, order, [])  # an ambiguous order must not leave an empty archive behind
    report = ImportReport(skipped=list(map(str, strays)), source_bytes=sum(f.size for f in found))
    with (
        Trajectory(out, "a", group, tolerance=tolerance) as run,
        contextlib.closing(ReadBack(run)) as readback,
    ):
        sources_before = [info.fields.source or {} for info in run._infos()]
        labelled = _labelled(found, order, [one["name"] for one in sources_before if one])
        by_label = _metrics_by_label([label for _, label in labelled] + run.frames, log, metrics)
        importer = _Importer(run, model, extra_classes, readback, report)
        known = [i for i, (_, label) in enumerate(labelled) if label in run]
        if known and len(known) <= known[-1]:
            text.warn(f"{name}: some new checkpoints are older than its last frame, and follow it.")
        for one, label in progress_bar.track(labelled, "import", progress, "file"):
            importer.add(one, label, by_label.get(label, {}))
        run.flush()
        size = run._history.archive.size
    report.archive_bytes = (
        size() if os.path.isdir(name) else os.path.getsize(locations.locate(name))
    )
    return report


def _labelled(found: list[Found], order: str, earlier: Sequence[str]) -> list[tuple[Found, str]]:
    if order not in ("number", "given", "time"):
        raise UsageError(f"`order` must be 'number', 'given' or 'time', found {order!r}.")
    if order == "time":
        found = sorted(found, key=lambda one: one.files[0].stat().st_mtime_ns)
    if order != "number" or (len(found) == 1 and not ordering.is_numbered(found[0].name)):
        return [(one, one.name) for one in found]
    names = [one.name for one in found]
    try:
        # With the earlier ones, a single new name still shows which of its numbers counts.
        with contextlib.suppress(ordering.Ambiguous):
            pairs = ordering.labels_in_order(names + [one for one in earlier if one not in names])
            return [(found[at], label) for at, label in pairs if at < len(found)]
        return [(found[at], label) for at, label in ordering.labels_in_order(names)]
    except ordering.Ambiguous as reason:
        raise UsageError(
            f"the checkpoints' order is ambiguous: {reason}. Pick one run with a pattern such as "
            "'folder/epoch_*', or pass --order given or --order time."
        ) from None


def _metrics_by_label(
    labels: list[str], log: Mapping[int, dict[str, float]], path: PathName | None
) -> dict[str, dict[str, float]]:
    if not log:
        return {}
    numbers = {label: int(label) for label in labels if label.isascii() and label.isdigit()}
    # ModelCheckpoint counts epochs from 1 and CSVLogger from 0; but a hand-written loop may not.
    from_zero = 0 in numbers.values() and max(numbers.values()) <= max(log)
    rows = {label: log.get(number - (not from_zero)) for label, number in numbers.items()}
    if missing := [
        label for label in dict.fromkeys(labels) if label != "0" and not rows.get(label)
    ]:
        text.warn(
            f"{path}: its epochs, {min(log)} to {max(log)}, give no metrics for the frames "
            f"{text.listing(missing)}."
        )
    return {label: row for label, row in rows.items() if row}


class _Importer:
    def __init__(
        self, run: Trajectory, model: Any, extra: Any, readback: ReadBack, report: ImportReport
    ) -> None:
        self._run = run
        self._model = model
        self._player: Player | None = Player(LoadOptions(extra))
        self._readback = readback
        self._report = report

    def add(self, found: Found, label: str, metrics: Mapping[str, float]) -> None:
        modified = found.files[0].stat().st_mtime
        source = {"name": found.name, "bytes": found.size, "modified": modified}
        if label in self._run:
            self._check_known(found, label, source)
            self._report.already_there.append(label)
            return
        checkpoint = found.read()
        source["digest"] = snapshot_digest(checkpoint.snapshot)
        snapshot = self._through_keras(found, checkpoint.snapshot).read_only()  # for the check
        about = About(label, {**checkpoint.metrics, **metrics}, checkpoint.metadata)
        about = replace(about, fields=FrameFields(source=source), time=modified)
        self._run._writing().append(lambda: snapshot, about)
        self._readback.check(label, snapshot)
        self._report.added.append(label)
        self._report.left_out_optimizer |= checkpoint.had_optimizer

    def _check_known(self, found: Found, label: str, source: dict[str, Any]) -> None:
        info = unwrap(self._run.at(label)).info
        stored = info.fields.source or {}
        if source.items() <= stored.items():
            return
        if snapshot_digest(found.read().snapshot) not in (stored.get("digest"), *info.digests):
            raise UsageError(
                f"{self._run._history.title} has a frame {label!r} with other weights than "
                f"{found.path}. If that is another run, import it into a group of its own."
            )

    def _through_keras(self, found: Found, raw: Snapshot) -> Snapshot:
        """Only a live model knows its weights' names and order, so go through one if we can."""
        frame = memory.frame_of(str(found.path), found.name, raw)
        if self._model is not None:
            Restorer(self._model).restore(frame)
            return self._run._capturer.snapshot(self._model)
        if self._player is None or raw.schema.tree != KERAS_STORE or not raw.models:
            return raw
        try:
            taken = self._run._capturer.snapshot(self._player.show(frame))
        except (ModelError, MissingPackageError) as error:
            text.warn(f"{error} Its weights and config are imported as the file has them.")
            self._player = None
            return raw
        pairs = zip(raw.schema.tensors, tensor_digests(raw), strict=True)
        lost = {digest for spec, digest in pairs if spec.role == WEIGHT} - {*tensor_digests(taken)}
        return raw if lost else taken
