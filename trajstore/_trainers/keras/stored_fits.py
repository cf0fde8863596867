"""What an archive knows of its resumable fits: how each was set up, and how it ended."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from trajstore._base.types import WEIGHT, FrameInfo, checksum
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._trainers.setups.run_setup import RunSetup

_SETUP, _OUTCOME = "trajstore/fits/setup-{}.json", "trajstore/fits/outcome-{}.json"
_STORED_AS = {"seed_and_data": "chance"}


@dataclass(frozen=True)
class FitSetup:
    """What tells one fit from another. Each part maps a name for people to a JSON value."""

    model: Mapping[str, Any] = field(default_factory=dict)  # with a trial's hyperparameters
    compiled: Mapping[str, Any] = field(default_factory=dict)  # optimizers and losses
    data: Mapping[str, Any] = field(default_factory=dict)
    seed_and_data: Mapping[str, Any] = field(default_factory=dict)  # the seed, and a digest
    trial: str | None = None
    after: int | None = None  # the number of the fit that its script ran before it
    start: RunSetup | None = None  # its data and starting weights; format 2 has none


@dataclass(frozen=True)
class StoredFit:
    number: int
    frames: list[StoredFrame]
    setup: FitSetup
    keeps_outcome: bool  # format 1's did not
    infos: list[FrameInfo]  # of its frames, and of those that were dropped
    begins_the_run: bool

    @property
    def epochs(self) -> int:
        """Keras's number of the epoch after its last frame's."""
        epoch = self.frames[-1].info.fields.epoch
        return 0 if epoch is None else epoch + 1


def stored_fits(history: History) -> list[StoredFit]:
    by_number: dict[int, list[StoredFrame]] = {}
    for frame in history.frames(range(len(history))):
        if frame.info.fields.resumable is not None:
            by_number.setdefault(frame.info.fields.resumable, []).append(frame)
    found: list[StoredFit] = []
    every = history.group.with_dropped()
    for number, frames in sorted(by_number.items()):
        digest = frames[-1].info.fields.config
        stored = _read(history, _SETUP.format(digest)) if digest else None
        if stored:
            keys = {name: _STORED_AS.get(name, name) for name in asdict(FitSetup())}
            setup = FitSetup(**{name: stored[key] for name, key in keys.items() if key in stored})
            start = stored.get("start")
            setup = replace(setup, start=start and RunSetup.from_text(json.dumps(start)))
        else:
            setup = _setup_from_frame(frames[0], found[-1].number if found else None)
        infos = [one for one in every if one.fields.resumable == number]
        found.append(StoredFit(number, frames, setup, bool(digest), infos, infos[0] is every[0]))
    return found


def _setup_from_frame(frame: StoredFrame, after: int | None) -> FitSetup:
    """What a fit's first frame tells, where no setup was stored."""
    shapes = sorted(list(one.shape) for one in frame.schema.tensors if one.role == WEIGHT)
    compiled, parts = {}, frame.reader.models()
    config = parts[0].training.details.get("config", {}) if parts and parts[0].training else {}
    if isinstance(config.get("loss"), str):
        compiled["loss"] = config["loss"]
    with contextlib.suppress(KeyError, TypeError):  # it may be a name, or wrap another
        optimizer = config["optimizer"]
        rate = optimizer["config"]["learning_rate"]
        compiled["optimizer"] = optimizer["class_name"]
        # Later, a callback may have changed it.
        if isinstance(rate, float) and after is None and frame.info.fields.epoch is None:
            compiled["optimizer learning_rate"] = rate
    return FitSetup({"the weights' shapes": shapes}, compiled, after=after)


def write_setup(writer: Writer, setup: FitSetup, after: int | None) -> str:
    """Returns its digest, for the fit's frames."""
    fields = asdict(replace(setup, after=after))
    data = json.dumps({_STORED_AS.get(name, name): one for name, one in fields.items()}).encode()
    path = _SETUP.format(digest := f"{checksum(data):016x}")
    if writer.history.archive.read_record(path) is None:
        writer.write_record(path, data, copied=True)
    return digest


def write_outcome(writer: Writer, last: StoredFrame, outcome: Any) -> None:
    writer.write_record(_OUTCOME.format(last.info.id), json.dumps(outcome).encode(), copied=True)


def outcome(history: History, last: StoredFrame) -> Any:
    """That of the fit that ended with this frame, or None."""
    return _read(history, _OUTCOME.format(last.info.id))


def _read(history: History, path: str) -> Any:
    return json.loads(history.archive.read_record(path) or b"null")
