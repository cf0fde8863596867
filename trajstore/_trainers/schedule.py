"""Whether a moment of training gets a frame."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trajstore._base import text
from trajstore._base.types import FrameInfo
from trajstore._history import checks
from trajstore._history.metrics import direction
from trajstore.errors import UsageError, UsageTypeError

Rule = Callable[[int, Mapping[str, float]], Any]


@dataclass(frozen=True)
class Schedule:
    """Chooses the moments that any rule wants, or with no rule all that the period offers."""

    period: int = 1
    seconds: float | None = None
    log_spaced: int | None = None
    monitor: str | None = None
    mode: str = "auto"
    rule: Rule | None = None
    sparse: bool = False  # whether it is usual that a moment lacks the monitored metric

    def check(self, title: str) -> None:
        if self.seconds is not None and not (
            isinstance(self.seconds, int | float) and self.seconds > 0
        ):
            raise UsageError(
                f"{title}: `seconds` must be a number above 0, found {self.seconds!r}."
            )
        if self.log_spaced is not None:
            checks.whole_number(title, "log_spaced", self.log_spaced, 1)
        if self.rule is not None and not callable(self.rule):
            raise UsageTypeError(f"{title}: `policy` is a function of (count, metrics).")
        if self.monitor is not None and self._sign is None:
            raise UsageError(
                f"{title}: cannot tell whether {self.monitor!r} should be low or high. "
                "Pass mode='min' or mode='max'."
            )

    @property
    def has_rules(self) -> bool:
        return bool(self.seconds or self.log_spaced or self.monitor is not None or self.rule)

    @property
    def _sign(self) -> int | None:
        mode = direction(str(self.monitor)) if self.mode == "auto" else self.mode
        return {"min": 1, "max": -1}.get(mode or "")

    def rules(self, count: int, history: Callable[[], Iterable[FrameInfo]]) -> list[Rule]:
        """Make the rules for one fit, which starts at `count`."""
        rules = [self.rule] if self.rule else []
        if self.seconds:
            rules.append(_every(self.seconds))
        if self.log_spaced:
            rules.append(_log_spaced(self.log_spaced, count))
        if self.monitor is not None:
            rules.append(_on_improvement(self.monitor, self._sign or 1, history(), self.sparse))
        return rules


def _every(seconds: float) -> Rule:
    last = time.monotonic()

    def rule(count: int, metrics: Mapping[str, float]) -> bool:
        nonlocal last
        if due := time.monotonic() - last >= seconds:
            last = time.monotonic()
        return due

    return rule


def _log_spaced(per_decade: int, start: int) -> Rule:
    def rung(count: int) -> int:
        return math.floor(per_decade * math.log10(count) + 1e-9) if count > 0 else -1

    reached = rung(start)

    def rule(count: int, metrics: Mapping[str, float]) -> bool:
        nonlocal reached
        before, reached = reached, rung(count)
        return reached > before

    return rule


def _on_improvement(metric: str, sign: int, history: Iterable[FrameInfo], sparse: bool) -> Rule:
    values = (sign * info.metrics.get(metric, math.nan) for info in history)
    best = min((value for value in values if not math.isnan(value)), default=math.inf)

    def rule(count: int, metrics: Mapping[str, float]) -> bool:
        nonlocal best
        if metric not in metrics and not sparse:
            text.warn(f"cannot monitor {metric!r}: the metrics are {text.listing(metrics)}.")
        if better := sign * metrics.get(metric, math.nan) < best:
            best = sign * metrics[metric]
        return better

    return rule
