"""The options that every logger takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from trajstore._base import limits, text
from trajstore._frameworks.keras import trials
from trajstore._history import checks
from trajstore._storage import urls
from trajstore._trainers.fit_writer import Settings
from trajstore._trainers.schedule import Rule, Schedule
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame


@dataclass
class Options:
    name: str  # of the archive
    period: int = 1
    append: bool = True
    step_offset: int = 0
    group: str | trials.Auto | None = None
    tolerance: float | None = None
    extras: Callable[[Any], Mapping[str, Any]] | None = None
    keyframe_interval: int = limits.USUAL_KEYFRAME_INTERVAL
    on_error: str = "raise"
    seconds: float | None = None
    log_spaced: int | None = None
    monitor: str | None = None
    mode: str = "auto"
    policy: Rule | None = None
    state: str | int | None = None
    resume: bool = False
    keep_states: int = 1
    parent: Frame | None = None
    include: str | Iterable[str] | None = None
    exclude: str | Iterable[str] = ()
    metadata: Mapping[str, Any] | None = None
    parity: bool = True
    segmented: bool = False
    sharded: Any = False
    storage_options: Mapping[str, Any] | None = None

    @classmethod
    def given(cls, filename: Any, options: Mapping[str, Any]) -> "Options":
        name, known = checks.file_name(filename), [one.name for one in fields(cls)[1:]]
        for option in options.keys() - set(known):
            raise UsageTypeError(
                f"{name}: there is no option {option!r}.{text.suggestion(option, known)}"
            )
        return cls(name, **options)

    def __post_init__(self) -> None:
        name = self.name = urls.parse(self.name, self.storage_options) or self.name
        urls.refuse_writing(name, is_archive=True)
        self.segmented = checks.flag(name, "segmented", self.segmented)
        checks.group_name(name, trials.group_name(self.group))
        self.period = checks.whole_number(name, "period", self.period, 1)
        self.step_offset = checks.whole_number(name, "step_offset", self.step_offset, -(2**62))
        if self.extras is not None and not callable(self.extras):
            raise UsageTypeError(
                f"{name}: expected a function of the model for `extras`, found {self.extras!r:.80}."
            )
        if self.on_error not in ("raise", "warn"):
            raise UsageError(
                f"{name}: `on_error` must be 'raise' or 'warn', found {self.on_error!r}."
            )
        if self.state not in (None, "last", "all"):
            if isinstance(self.state, str | bool):
                raise UsageError(
                    f"{name}: `state` must be 'last', 'all' or a number, found {self.state!r}."
                )
            self.state = checks.whole_number(name, "state", self.state, 1)
        self.schedule().check(name)
        self.tolerance = checks.tolerance(name, self.tolerance)
        self.parity = checks.flag(name, "parity", self.parity)
        self.metadata = checks.metadata(name, self.metadata)

    def schedule(self, sparse: bool = False) -> Schedule:
        rules = self.seconds, self.log_spaced, self.monitor, self.mode, self.policy
        return Schedule(self.period, *rules, sparse)

    def settings(self, unit: str, keep_states: int, sparse: bool = False) -> Settings:
        advice = " To keep runs apart, give each a `group`."
        return Settings(unit, self.schedule(sparse), self.state, keep_states, advice)

    def of_trajectory(self) -> dict[str, Any]:
        names = "tolerance", "keyframe_interval", "parent", "include", "exclude", "parity"
        return {name: getattr(self, name) for name in (*names, "segmented", "storage_options")}
