"""The options that the recorders share: their types, defaults, meanings and checks."""

import functools
import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from inspect import Parameter
from typing import Any, TypedDict, TypeVar

from trajstore._base import text
from trajstore._frameworks import trials
from trajstore._history import checks
from trajstore._history.quota.rules import Keep
from trajstore._storage.location import Location
from trajstore._trainers.schedule import Rule, Schedule
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.open_run import ArchiveOptions, Base, with_settings

Extras = Callable[[Any], Mapping[str, Any]]
Class = TypeVar("Class", bound=type)


@dataclass(frozen=True, kw_only=True, repr=False)  # a URL and its options may hold secrets
class Options(ArchiveOptions):
    """A recorder's options, after they have been checked. `_MEANINGS` explains each."""

    filename: str | os.PathLike[str] | Location
    period: int = 1
    append: bool = True
    step_offset: int = 0
    group: str | trials.Auto | None = None
    extras: Extras | None = None
    on_error: str = "raise"
    seconds: float | None = None
    log_spaced: int | None = None
    policy: Rule | None = None
    state: str | int | None = None
    resume: bool = False
    keep_states: int = 1
    metadata: Mapping[str, Any] | None = None
    storage_options: Mapping[str, Any] | None = None

    @classmethod
    def given(
        cls, filename: Any, keywords: Mapping[str, Any], allowed: Any, **named: Any
    ) -> "Options":
        """Check a user's options. `allowed` is the TypedDict that lists the valid `keywords`."""
        known = [*allowed.__annotations__, *named]
        for option in keywords.keys() - set(known):
            raise UsageTypeError(
                f"{Location.of(filename)}: there is no option {option!r}."
                f"{text.suggestion(option, known)}"
            )
        return cls(filename=filename, **keywords, **named)._checked()

    def locate(self) -> Location:
        """Return the archive's place. A relative path starts from today's working directory."""
        location = Location.of(self.filename, self.storage_options)
        return with_settings(location, self.base, self.max_memory)

    @functools.cached_property  # locating asks the file system, and Lightning asks at every frame
    def name(self) -> str:
        """The archive's name for messages, without any secret."""
        return self.locate().name

    def schedule(self, sparse: bool = False) -> Schedule:
        rules = self.seconds, self.log_spaced, self.monitor, self.mode, self.policy
        return Schedule(self.period, *rules, sparse)

    def _checked(self) -> "Options":
        name, state = self.name, self.state
        self.locate().refuse_writing(is_archive=True)
        checks.group_name(name, trials.group_name(self.group))
        if self.extras is not None and not callable(self.extras):
            raise UsageTypeError(
                f"{name}: expected a function of the model for `extras`, "
                f"found {text.brief(self.extras)}."
            )
        if self.on_error not in ("raise", "warn"):
            raise UsageError(
                f"{name}: `on_error` must be 'raise' or 'warn', found {self.on_error!r}."
            )
        if state not in (None, "last", "all"):
            if isinstance(state, str | bool):
                raise UsageError(
                    f"{name}: `state` must be 'last', 'all' or a number, found {state!r}."
                )
            state = checks.whole_number(name, "state", state, 1)
        self.schedule().check(name)
        self.quota(name)
        return replace(
            self,
            period=checks.whole_number(name, "period", self.period, 1),
            step_offset=checks.whole_number(name, "step_offset", self.step_offset, -(2**62)),
            keep_states=checks.whole_number(name, "keep_states", self.keep_states, 0),
            state=state,
            tolerance=checks.tolerance(name, self.tolerance),
            dtype=checks.float_type(name, self.dtype),
            parity=checks.flag(name, "parity", self.parity),
            segmented=checks.flag(name, "segmented", self.segmented),
            metadata=checks.metadata(name, self.metadata),
        )


# These say which of the options a recorder takes as keywords, in the form that editors read.


class FileKeywords(TypedDict, total=False):
    parity: bool
    segmented: bool
    storage_options: Mapping[str, Any] | None


class StorageKeywords(FileKeywords, total=False):
    tolerance: float | None
    keyframe_interval: int | None
    base: Base
    max_memory: int | float | str | None
    max_size: int | float | str | None
    max_tolerance: float
    keep: Keep | None
    dtype: Any
    metadata: Mapping[str, Any] | None


class LoggerKeywords(StorageKeywords, total=False):
    extras: Extras | None
    on_error: str
    seconds: float | None
    log_spaced: int | None
    monitor: str | None
    mode: str
    policy: Rule | None
    state: str | int | None
    resume: bool
    keep_states: int
    parent: Frame | None
    include: str | Iterable[str] | None
    exclude: str | Iterable[str]


class CallbackKeywords(LoggerKeywords, total=False):
    append: bool
    step_offset: int
    group: str | trials.Auto | None
    sharded: Any


class RecorderKeywords(CallbackKeywords, total=False):
    period: int


_MEANINGS = {
    "filename": "The archive's path or URL.",
    "period": "How many epochs or steps lie between two frames.",
    "append": "With False, the first fit replaces the archive, or only its `group` if it has one.",
    "step_offset": "The lowest count that labels start from.",
    "group": "A name for this run, so that one archive can hold several. A new run under a name "
    "that is in use sets the earlier one aside. In a search, `trajstore.AUTO` gives each trial a "
    "group with its hyperparameters.",
    "tolerance": "Lets each weight be off by this much times the RMS of its tensor. The last frame "
    "of a fit stays exact. With None, every frame is exact.",
    "keyframe_interval": "Every frame with this spacing is stored without reference to earlier "
    "ones, which bounds the cost of reading a frame. By default it is 32, or more if steps change "
    "so little that they are cheap to read.",
    "base": "Weights that are kept elsewhere, so that only differences from them are stored: a Hub "
    "model's name, a folder, a .safetensors file or a `Frame` of another archive. By default a "
    "PEFT model's frozen weights are left in its own base; False stores everything.",
    "max_memory": 'The most memory that writing may add, in bytes or as text such as "2GB". By '
    "default, half of what is free. A model that does not fit is not copied, and waits longer.",
    "max_size": "The most room that all of the archive's files may take at any moment, in bytes or "
    'as text such as "20GB". Older frames become less exact as far as needed, and after that some '
    "are dropped. The latest, the best and what resuming needs stay exact.",
    "max_tolerance": "The coarsest that `max_size` may make a frame. With 0, frames are only "
    "dropped.",
    "keep": "A `Keep` that says which frames stay. The others are dropped as the run goes on.",
    "dtype": 'A type such as "bfloat16" that wider floats are rounded to. State files, and frames '
    "with training state, keep the originals.",
    "metadata": "JSON values that describe the run. Readers find them in `run.metadata`.",
    "extras": "A function of the model that returns a dict of arrays to store with each frame.",
    "on_error": 'With "warn" in place of "raise", training goes on when a frame cannot be written.',
    "seconds": "Asks for a frame when this much time has passed. This option, `log_spaced`, "
    "`monitor` and `policy` choose among the moments that `period` offers; a frame is stored if "
    "any of them asks for it.",
    "log_spaced": "Asks for this many frames each time that the count grows tenfold.",
    "monitor": "Asks for a frame whenever the metric of this name improves.",
    "mode": 'Whether `monitor` should be low ("min") or high ("max"). "auto" goes by its name.',
    "policy": "A function of the count and the metrics that returns whether it wants a frame.",
    "state": 'Which frames also keep the optimizer\'s state inside the archive: "last", "all", '
    "or a number n for every n-th frame.",
    "resume": "Whether a script that is run again goes on where it stopped.",
    "keep_states": "How many of the newest training states are kept in files beside the archive. "
    "Keras's `Logger` writes them only with `resume`; the other recorders do unless this is 0.",
    "parent": "The `Frame` that a new `group` branches from.",
    "include": "Patterns for the names of the only weights to store.",
    "exclude": "Patterns for the names of weights to leave out.",
    "sharded": "True or a process group makes every rank write what it holds. A sharded model is "
    "written that way without this option.",
    "parity": "Whether to spend about 1% more room so that readers can mend small damage.",
    "segmented": "Whether to write files that never change, for a mount that appends slowly.",
    "storage_options": "Options for fsspec, such as credentials, if `filename` is a URL.",
}


def takes(keywords: Any) -> Callable[[Class], Class]:
    """Show a recorder's shared options in its signature and its docstring, as `help()` reads them.

    The docstring has an "Args:" section with the recorder's own arguments, and then an example.
    """
    defaults = {one.name: one.default for one in fields(Options)}

    def show(recorder: Any) -> Any:
        init, kinds = recorder.__init__, keywords.__annotations__
        *own, _ = (signature := inspect.signature(init)).parameters.values()
        shared = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name], annotation=kinds[name])
            for name in _MEANINGS
            if name in kinds
        ]
        init.__signature__ = signature.replace(parameters=[*own, *shared])
        init.__annotations__ = {one.name: one.annotation for one in [*own[1:], *shared]}
        if recorder.__doc__:
            recorder.__doc__ = _with_arguments(recorder.__doc__, init.__annotations__)
        return recorder

    return show


def _with_arguments(docstring: str, names: Iterable[str]) -> str:
    """Complete a docstring's "Args:" section, in the order of the `names`."""
    start, own, example = re.split(r"\nArgs:\n|\n\nExample:", inspect.cleandoc(docstring))
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", own, re.MULTILINE)
    meanings = _MEANINGS | {name: " ".join(meaning.split()) for name, meaning in entries}
    indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    lines = (textwrap.fill(f"{name}: {meanings[name]}", 96, **indents) for name in names)
    return "\n".join([start, "Args:", *lines, "", f"Example:{example}"])
