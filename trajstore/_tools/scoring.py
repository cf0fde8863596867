"""Comparing the user's score of each frame in a copy with its score in the source."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trajstore._base import progress as progress_bar
from trajstore._base import text
from trajstore._base.containers import SEQUENCES, map_leaves
from trajstore._history import checks
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore._tools.copying import CopyPlan
from trajstore.errors import DamageError, StorageError, UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame

Key = tuple[str | None, str]  # a frame's group and label


@dataclass(frozen=True)
class Check:
    passed: bool
    change: float  # the largest; or that of the frame that failed, infinite if it had no score
    scored: int  # how many frames
    fault: str = ""  # what failed, as a clause


class Scores:
    """Scores the source's frames once, and checks trial copies against them.

    A frame that a copy leaves unchanged is not scored again.
    """

    def __init__(
        self, plan: CopyPlan, score: Callable[[Frame], Any], within: float, progress: bool
    ) -> None:
        self._score, self.within, self._progress = score, within, progress
        self._expected: dict[Key, tuple[np.ndarray, float | None]] = {}  # with the tolerance
        self._failed: list[Key] = []  # the latest first
        self.raised = ""  # the first error that a copy's frame gave
        self.noise = 0.0  # how far two scores of one frame lay apart
        self.frames: list[tuple[str | None, int]] = []  # by group and position in the source
        for group, positions in plan.positions.items():
            infos = plan.source.of_group(group).group.infos()
            kept = (at for at in positions if not (plan.is_exact(group, at) or infos[at].has_state))
            self.frames += [(group, at) for at in kept]
        self._score_source(plan.source)

    def _score_source(self, source: History) -> None:
        history, frame = source, None
        with progress_bar.counter(len(self.frames), "score the source", self._progress) as advance:
            for group, at in self.frames:
                history = history if history.group_name == group else source.of_group(group)
                value = self._of_source(frame := history.frame(at))
                self._expected[group, frame.label] = value, frame.info.tolerance
                advance(1)
        if frame is None:
            return
        self.noise = _distance(self._of_source(frame), value)
        blind = [key[1] for key, (one, _) in self._expected.items() if not np.isfinite(one).any()]
        if len(blind) == len(self._expected):
            raise UsageError(
                f"{source.name}: `score` is NaN or infinite for every frame, so it cannot judge a "
                "tolerance. Pass a function that returns a finite number."
            )
        if blind:
            text.warn(
                f"{source.name}: `score` is NaN or infinite for {text.listing(blind)}. There it "
                "only has to stay so; name those frames in `exact` to keep them as they are."
            )

    def _of_source(self, frame: StoredFrame) -> np.ndarray:
        try:
            value = self._score(Frame(frame))
        except (DamageError, StorageError, MemoryError):
            raise
        except Exception as error:
            raise UsageError(
                f"{frame.title}: `score` raised {text.first_line(error)}. It must work on every "
                "kept frame of the source, except those named in `exact`."
            ) from error
        return _numbers(frame.title, value)

    def check(self, location: Location, what: str) -> Check:
        """Score a copy until a frame fails. Frames that failed in earlier trials go first."""
        with contextlib.closing(History.open(location, None, first=True)) as copy:
            keys = self._changed(copy)
            earlier = [key for key in self._failed if key in keys]
            history, largest = copy, 0.0
            with progress_bar.counter(len(keys), what, self._progress) as advance:
                for count, key in enumerate(dict.fromkeys([*earlier, *keys]), 1):
                    history = history if history.group_name == key[0] else copy.of_group(key[0])
                    change, fault = self._compare(key, history.frame(keys[key]))
                    advance(1)
                    if change > self.within:
                        self._failed = [key, *(one for one in self._failed if one != key)]
                        return Check(False, change, count, fault)
                    largest = max(largest, change)
        return Check(True, largest, len(keys))

    def _changed(self, copy: History) -> dict[Key, int]:
        """Return the positions of the frames to which the copy has added an error."""
        return {
            key: at
            for group in copy.archive.group_names()
            for at, info in enumerate(copy.archive.group(group).infos())
            if (key := (group, info.label)) in self._expected
            and info.tolerance != self._expected[key][1]
        }

    def _compare(self, key: Key, frame: StoredFrame) -> tuple[float, str]:
        where = f"frame {key[1]!r}" + ("" if key[0] is None else f" of group {key[0]!r}")
        try:
            value = self._score(Frame(frame))
        except (DamageError, StorageError, MemoryError):
            raise
        except Exception as error:  # coarse weights can give a NaN, which many metrics refuse
            fault = f"`score` raised {text.first_line(error)} for {where}"
            self.raised = self.raised or fault
            return math.inf, fault
        change = _distance(_numbers(frame.title, value), self._expected[key][0])
        if math.isinf(change):
            return change, f"the score of {where} becomes {value!r:.60}"
        return change, f"the score of {where} moves by {change:.3g}"


def _numbers(title: str, value: Any) -> np.ndarray:
    """Return a score as a new float64 array, since `score` may reuse its own array."""
    with contextlib.suppress(TypeError, ValueError):
        numbers = np.array(_plain(checks.unmasked(value)))
        if numbers.size and numbers.dtype.kind in "biuf":
            return numbers.astype(np.float64)
    raise UsageTypeError(
        f"{title}: `score` must return a real number, or an array or list of them; "
        f"found {text.brief(value)}."
    )


def _plain(value: Any) -> Any:
    """Convert tensors with `tolist`, which works on a GPU, with gradients and in bfloat16."""
    return map_leaves(_as_lists, value, SEQUENCES)


def _as_lists(value: Any) -> Any:
    if not hasattr(value, "tolist") and hasattr(value, "numpy"):
        value = np.asarray(value.numpy())
    return value.tolist() if hasattr(value, "tolist") else value


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference of any element. NaN is infinitely far from all but NaN."""
    if found.shape != expected.shape:
        return math.inf
    with np.errstate(all="ignore"):
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        largest = float(np.where(same, 0, np.abs(found - expected)).max())
    return math.inf if math.isnan(largest) else largest
