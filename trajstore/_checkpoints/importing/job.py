"""One import: its options, which checkpoints it takes, and its report."""

import filecmp
import os
from collections.abc import Sequence
from pathlib import Path

from trajstore._base import nesting, text
from trajstore._base import progress as progress_bar
from trajstore._checkpoints.formats import tensorflow
from trajstore._checkpoints.formats.checkpoint import Progress
from trajstore._checkpoints.importing import discovery, events, kinds, labelling
from trajstore._checkpoints.importing import metrics as metrics_files
from trajstore._checkpoints.importing.adding import Adder, ImportReport
from trajstore._checkpoints.importing.discovery import Listing
from trajstore._checkpoints.importing.found import TRAINER_STATE, FoundCheckpoint, of_trainer_state
from trajstore._checkpoints.importing.labelling import Labelled
from trajstore._checkpoints.importing.order import is_numbered
from trajstore._frameworks.trees import Builder
from trajstore._storage.local import os_errors
from trajstore._storage.location import Location
from trajstore.errors import UsageError
from trajstore.trajectory.frame import unwrap
from trajstore.trajectory.frames import view_of

_OF_TENSORFLOW = (tensorflow.read_checkpoint, tensorflow.read_saved_model)

_WHY_NOT = "another checkpoint has its place in the series", "it has no epoch or step of its own"


class ImportJob:
    def __init__(
        self,
        sources: list[str],
        location: Location,
        metrics: str | os.PathLike[str] | None,
        order: str,
        state: str | None,
        progress: bool,
    ) -> None:
        self.sources, self.name, self.path = sources, location.name, location.address
        self._metrics = Path(metrics) if metrics else None
        self._order, self._state, self.shows_progress = order, state, progress
        self._peeked: dict[Path, tuple[list[tuple[int, float]], Progress]] = {}
        self.report, self.is_live = ImportReport(), False
        self.sizes: dict[str, int] = {}  # of the checkpoints, by label

    def discover(self) -> Listing:
        with os_errors(text.listing(self.sources), "list it"):
            return discovery.discover(self.sources, self.path)

    def listing(self) -> Listing:
        """Find and check the checkpoints first, so that a mistake leaves no empty archive."""
        listing = self.discover()
        for error in listing.broken:
            raise error
        if not listing.found:
            numbered = (one for one in listing.strays if is_numbered(one.name))
            if unknown := [
                str(one) for one in numbered if one.is_file() and not events.is_file(one)
            ]:
                raise UsageError(
                    f"{text.listing(unknown)}: no checkpoints in a format that trajstore knows. It "
                    f"reads {kinds.NAMES}. Load them with their own program, and `append` each."
                )
            self.skip(listing.strays, [], [])
            raise UsageError(f"{text.listing(self.sources)}: no checkpoints ({kinds.NAMES}).")
        for one in listing.found:
            if os.path.exists(self.name) and any(file.samefile(self.name) for file in one.files):
                raise UsageError(f"{self.name}: the output is one of the checkpoints.")
        self.metrics_of(self.label(listing.found, None)[0], [], quiet=True)
        return listing

    def _peek(self, found: FoundCheckpoint) -> Progress:
        stamps = found.stamps()
        if found.path not in self._peeked or self._peeked[found.path][0] != stamps:
            self._peeked[found.path] = stamps, found.peek()
        return self._peeked[found.path][1]

    def label(
        self, found: Sequence[FoundCheckpoint], adder: Adder | None
    ) -> tuple[list[Labelled], list[Labelled]]:
        infos = view_of(adder.run).infos() if adder else []
        sources = [(info.label, info.fields.source) for info in infos if info.fields.source]
        earlier = list(dict.fromkeys(str(one.get("name")) for _, one in sources))
        placed, others = labelling.label(found, self._peek, self._order, earlier, self.is_live)
        # A checkpoint keeps the label that it got, whatever the names beside it say by now.
        known = {(one.get("name"), one.get("modified")): label for label, one in sources}

        def as_before(one: Labelled) -> Labelled:
            times = [time for _, time in one.found.stamps()]
            labels = (known.get((one.found.name, time)) for time in (max(times), times[0]))
            return Labelled(one.found, one.progress, next(filter(None, labels), one.label))

        return list(map(as_before, placed)), others

    def metrics_file(self, placed: Sequence[Labelled]) -> Path | None:
        return self._metrics or metrics_files.beside(placed)

    def metrics_of(
        self, placed: Sequence[Labelled], earlier: Sequence[str], quiet: bool = False
    ) -> dict[str, dict[str, float]]:
        path = self.metrics_file(placed)
        return metrics_files.by_label(path, placed, earlier, quiet) if path and placed else {}

    def state_of(self, found: FoundCheckpoint) -> str:
        return self._state or ("all" if found.reader in _OF_TENSORFLOW else "last")

    def add_all(self, listing: Listing, adder: Adder) -> None:
        run, (placed, others) = adder.run, self.label(listing.found, adder)
        self._refuse_another_run(placed, adder)
        self.skip(listing.strays, others, placed)
        metrics = self.metrics_of(placed, run.frames)
        known = [i for i, one in enumerate(placed) if one.label in run]
        if known and len(known) <= known[-1]:
            text.warn(
                f"{self.name}: some new checkpoints are older than its last frame, and follow it."
            )
        for one in progress_bar.track(placed, "import", self.shows_progress, "file"):
            state = self.state_of(one.found)
            with_state = state == "all" or (state == "last" and one is placed[-1])
            self.note(one, adder.add(one, metrics.get(one.label, {}), with_state, False))
        self.keep_metrics_file(placed, adder)

    def _refuse_another_run(self, placed: Sequence[Labelled], adder: Adder) -> None:
        """Raise if a new Trainer checkpoint does not go on from the archive's last one."""
        run, key = adder.run, nesting.file_key(TRAINER_STATE, 0)
        new = [one for one in placed if one.progress.history and one.label not in run]
        if not (new and len(run) and self._order == "number"):
            return
        if key in (stored := Builder(unwrap(run[-1]))).slots:
            last = of_trainer_state(stored.stored(key).item())
            pair = sorted((last, new[0].progress), key=lambda one: one.step or 0)
            if not labelling.goes_on(*pair):
                raise UsageError(
                    f"{new[0].found.path} is of another run than frame {run[-1].label!r} of "
                    f"{self.name}: their {TRAINER_STATE} files disagree. Import it into a group of "
                    "its own, or pass --order given to append it anyway."
                )

    def note(self, one: Labelled, is_new: bool) -> None:
        if one.label not in self.sizes:
            (self.report.added if is_new else self.report.already_there).append(one.label)
        self.sizes[one.label] = sum(size for size, _ in self._peeked[one.found.path][0])

    def keep_metrics_file(self, placed: Sequence[Labelled], adder: Adder) -> None:
        """Attach the metrics file, as it also has the epochs that have no checkpoint."""
        if (path := self.metrics_file(placed)) and path.is_file():
            name = path.name if adder.run.group is None else f"{adder.run.group}/{path.name}"
            if adder.run.attachments.get(name) != (data := path.read_bytes()):
                adder.run.attach(name, data)

    def skip(self, strays: list[Path], others: list[Labelled], placed: Sequence[Labelled]) -> None:
        metrics = self.metrics_file(placed)
        strays = [one for one in strays if not (metrics and _is_same_file(one, metrics))]
        others = [one for one in others if not any(_is_copy(one, twin) for twin in placed)]
        self.report.skipped = [*map(str, strays), *(str(one.found.path) for one in others)]
        self.report.left_out += [f"{path}: no checkpoint, and part of none" for path in strays]
        self.report.left_out += [
            f"{one.found.path}: {_WHY_NOT[one.place is None]}; import it by itself"
            for one in others
        ]
        if self.report.skipped:
            names = text.listing(self.report.skipped, most=40)
            text.warn(f"skipped these, which are not numbered checkpoints: {names}.")

    def finished(self, adder: Adder) -> ImportReport:
        report = self.report
        report.source_bytes = sum(self.sizes.values())
        report.left_out = [one for lacks in adder.lacks.values() for one in lacks] + report.left_out
        return report


def _is_same_file(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)


def _is_copy(one: Labelled, twin: Labelled) -> bool:
    """Return whether two checkpoints are identical, as last.ckpt and the newest often are."""
    a, b = one.found, twin.found
    if one.place != twin.place or len(a.files) != len(b.files) or a.others or b.others:
        return False
    return all(filecmp.cmp(x, y, shallow=False) for x, y in zip(a.files, b.files, strict=True))
