"""What a user has asked to keep, and in how much room."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from trajstore._base import sizes
from trajstore._base.types import FrameInfo
from trajstore._history import checks, metrics
from trajstore._history.quota import spread
from trajstore.errors import UsageError, UsageTypeError

MAX_TOLERANCE = 0.1
_LEAST_SIZE = 100_000  # the index and the room that is spared take most of this


@dataclass(frozen=True)
class Keep:
    """The frames that stay while a run goes on. A frame stays if any of the rules chooses it.

    The latest frame, the best, tagged frames, the parents of branches and the frames that a fit
    resumes from always stay. A frame that is dropped keeps its metrics, in `run.logs`.

    Attributes:
        last: Keep the last n frames.
        best: Keep the n frames with the best `metric`.
        every: Keep every n-th frame, starting with the first.
        log_spaced: Keep n frames, with gaps that grow by a steady factor.
        metric: The metric for `best`. By default it is the recorder's `monitor`, or else the one
            that `compare` would choose, such as "val_loss".
        mode: "min" if lower values are better, "max" if higher ones are, or "auto" to tell from the
            metric's name.

    Example:
        keep = trajstore.Keep(last=3, best=2, every=10)
        with trajstore.Trajectory("new.tar", "w", keep=keep) as run:
            run.append({"w": np.zeros(3)}, metrics={"loss": 0.5})
    """

    _: KW_ONLY
    last: int | None = None
    best: int | None = None
    every: int | None = None
    log_spaced: int | None = None
    metric: str | None = None
    mode: str = "auto"

    def __post_init__(self) -> None:
        counts = {name: getattr(self, name) for name in ("last", "best", "every", "log_spaced")}
        if all(count is None for count in counts.values()):
            raise UsageError("Keep: give at least one of `last`, `best`, `every` and `log_spaced`.")
        for name, count in counts.items():
            if count is not None:
                object.__setattr__(self, name, checks.whole_number("Keep", name, count, 1))
        if not isinstance(self.metric, str | None):
            raise UsageTypeError(f"Keep: `metric` is a metric's name, found {self.metric!r:.80}.")
        if self.metric is None and self.mode != "auto":
            raise UsageError("Keep: `mode` goes with a `metric`. Name that too.")
        if self.metric is not None:
            metrics.better("Keep", self.metric, self.mode)


@dataclass(frozen=True)
class Rules:
    """What decides on one group's frames. It is stored, so that other groups' writers heed it."""

    keep: Keep | None = None
    monitor: str | None = None
    mode: str = "auto"
    max_tolerance: float | None = None

    @classmethod
    def parse(cls, row: dict[str, Any]) -> "Rules":
        keep, most = row.get("keep"), row.get("max_tolerance")
        named = row.get("monitor"), row.get("mode", "auto")
        return cls(keep and Keep(**keep), *named, None if most is None else float(most))

    def tolerance_within(self, most: float) -> float:
        return most if self.max_tolerance is None else min(most, self.max_tolerance)

    def rankings(self, infos: Sequence[FrameInfo]) -> list[list[int]]:
        """Return the positions from best to worst, by each metric that counts. Keep's is first."""
        columns = metrics.columns(infos)
        named = [(self.keep.metric, self.keep.mode)] if self.keep else []
        named = [(name, mode) for name, mode in (*named, (self.monitor, self.mode)) if name]
        if not any(name in columns for name, _ in named) and (usual := metrics.usual([columns])):
            named.append((usual, "auto"))
        return [
            metrics.best_first(columns[name], metrics.better("", name, mode))
            if name in columns
            else []
            for name, mode in named
        ]

    def last_and_best(self, infos: Sequence[FrameInfo]) -> set[int]:
        """Return the positions that `keep` asks for by name, which no quota may drop."""
        if self.keep is None:
            return set()
        last = range(len(infos))[-self.keep.last :] if self.keep.last else ()
        return {*last, *next(iter(self.rankings(infos)), [])[: self.keep.best or 0]}

    def spaced(self, serials: Sequence[int]) -> set[int]:
        """Return the positions that `every` and `log_spaced` choose."""
        keep, chosen = self.keep, set[int]()
        if keep and keep.every:
            chosen |= {at for at, serial in enumerate(serials) if serial % keep.every == 0}
        if keep and keep.log_spaced:
            chosen |= spread.log_spaced(serials, keep.log_spaced)
        return chosen


@dataclass(frozen=True)
class Quota:
    max_size: int | None = None
    max_tolerance: float = MAX_TOLERANCE
    rules: Rules = Rules()
    # For `prune`, which says itself what it has done.
    is_quiet: bool = False
    exact: frozenset[str] = frozenset()  # the ids of further frames that stay as they are
    elsewhere: int = 0  # the bytes of files that are yet to join the archive

    @property
    def is_set(self) -> bool:
        return self.max_size is not None or self.rules.keep is not None

    @property
    def keeps_first(self) -> bool:
        """Whether a run's first frame stays: for a rule, or to measure the others' errors by."""
        keep = self.rules.keep
        if keep is None or (self.max_size and self.max_tolerance):
            return True
        return bool(keep.every) or (keep.log_spaced or 0) > 1


NO_QUOTA = Quota()


def checked(
    title: str, max_size: Any, max_tolerance: Any, keep: Any, monitor: str | None, mode: str
) -> Quota:
    if not isinstance(keep, Keep | None):
        raise UsageTypeError(
            f"{title}: expected a Keep for `keep`, such as trajstore.Keep(last=3, best=2); found "
            f"{keep!r:.80}."
        )
    size = None if max_size is None else sizes.parse(title, "max_size", max_size)
    if size is not None and size < _LEAST_SIZE:
        raise UsageError(f"{title}: `max_size` must be at least 100kB, found {max_size!r}.")
    if max_tolerance is None:
        raise UsageTypeError(f"{title}: `max_tolerance` is a number. With 0, frames stay exact.")
    tolerance = checks.tolerance(title, max_tolerance, "max_tolerance") or 0.0
    return Quota(size, tolerance, Rules(keep, monitor, mode, tolerance if size else 0.0))
