"""What the callbacks for Lightning and Hugging Face share."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._frameworks import loop_states, randomness
from trajstore._frameworks.logs import numbers
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import torch_values
from trajstore._trainers import resume_points
from trajstore._trainers.moments import Moment, MomentLoop
from trajstore._trainers.options import Options
from trajstore.errors import UsageError

_UNITS = {"post_epoch": "epochs", "post_batch": "batches"}


class CallbackSetup:
    """A callback's options, from which each fit gets its session."""

    def __init__(self, kind: str, options: Options, when: str) -> None:
        self._kind, self.options = kind, options
        if when not in _UNITS:
            raise UsageError(
                f"{self.options.name}: `when` is one of {text.listing(_UNITS)}, found {when!r}."
            )
        self._unit, self.by_epoch = _UNITS[when], when == "post_epoch"

    def begin(
        self,
        model: Callable[[], Any],
        moment: Moment,
        resumed: Resumed | None,
        about: Mapping[str, Any],
        files: Callable[[], Mapping[str, bytes]] = dict,
    ) -> MomentLoop:
        options, self.options = self.options, replace(self.options, append=True)
        if resumed and not options.append:
            text.notice(f"{options.name}: the run is resumed, so append=False is ignored.")
            options = self.options
        loop = MomentLoop(options, self._kind, self._unit, model)
        loop.files = files
        try:
            loop.open()
            history = loop.history if options.resume and not (resumed or moment.step) else None
            if history is not None and resume_points.latest(history) is not None:
                raise UsageError(
                    f"{loop.title}: only the trainer itself can resume. Give it "
                    f"trajstore.{self._kind}.checkpoint({options.name!r}) as its checkpoint."
                )
            loop.begin(moment, resumed, about)
        except BaseException as error:
            loop.close(error)
            raise
        return loop


def finish(loop: MomentLoop) -> None:
    try:
        loop.end(with_state=False)
    except BaseException as error:
        loop.close(error)
        raise
    loop.close()


class Wrappers:
    """Methods of a trainer's objects that go through us for the length of a fit.

    A trainer calls no hook between its last act on a step and its first on the next.
    """

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def add(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Send calls of a method to `around`, which gets the method and then its arguments."""
        method, was_own = getattr(owner, name), name in vars(owner)
        setattr(owner, name, lambda *arguments, **named: around(method, *arguments, **named))
        self._undo.callback(*(setattr, owner, name, method) if was_own else (delattr, owner, name))

    def remove(self) -> None:
        self._undo.close()


def learning_rate(optimizers: Iterable[Any]) -> dict[str, float]:
    rates = (group.get("lr") for one in optimizers for group in getattr(one, "param_groups", ()))
    return numbers({"learning_rate": next(rates, None)})


class Randomness:
    """The global random states, with the generators that data loaders were given."""

    def __init__(self, loaders: Callable[[], Iterable[Any]]) -> None:
        self._loaders = loaders

    def _generators(self) -> dict[str, Any]:
        found = {}
        for number, loader in enumerate(self._loaders()):
            waiting = [(str(number), loader)]
            for path, owner in waiting:
                if hasattr(generator := getattr(owner, "generator", None), "set_state"):
                    found[path] = generator
                for name in ("sampler", "batch_sampler") if path.count(".") < 3 else ():
                    if (inner := getattr(owner, name, None)) is not None:
                        waiting.append((f"{path}.{name}", inner))
        return found

    def current(self) -> dict[str, Any]:
        own = {path: to_array(one.get_state()) for path, one in self._generators().items()}
        return randomness.current() | {"loaders": own}

    def restore(self, stored: Mapping[str, Any]) -> None:
        randomness.restore(stored)
        for path, generator in self._generators().items():
            if path in stored["loaders"]:
                generator.set_state(torch_values.to_torch(stored["loaders"][path]))

    def has_moved(self, since: Mapping[str, Any]) -> bool:
        return loop_states.to_text(since) != loop_states.to_text(self.current())


class Evaluations:
    """Warns once if evaluations and frames miss each other, as `best` knows only frames."""

    def __init__(self, title: str, advice: str) -> None:
        self._title, self._advice, self._has_warned = title, advice, False
        self.latest = self._framed = 0  # steps

    def frame_is_due(self, step: int, is_last: bool) -> None:
        if self._framed < self.latest < step and not (is_last or self._has_warned):
            self._has_warned = True
            text.warn(
                f"{self._title}: the evaluation at step {self.latest} has no frame, and the frame "
                f"at step {step} has no evaluation, so `best` cannot choose either. {self._advice}"
            )
        self._framed = step


def warn_of_going_on(title: str, step: int) -> None:
    text.warn(
        f"{title}: the script's own code stopped this run at step {step}, and now it goes on, as "
        "after a pre-emption. If it is finished, restore its last frame and leave out the training."
    )


def warn_of_persistent_workers(title: str, loaders: Iterable[Any]) -> None:
    if any(getattr(one, "persistent_workers", False) for one in loaders):
        text.warn_inexact(
            f"{title}: the random states of persistent workers cannot be stored. If the dataset "
            "draws random numbers, the run will not end bit for bit like an unbroken one."
        )


def warn_of_other_place(title: str, planned: str, found: str) -> None:
    text.warn_inexact(
        f"{title}: the run was to go on at {planned}, but the trainer is at {found}, so it will "
        "not end like an unbroken one. Another batch size or dataset can cause that."
    )


def is_stream(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", None)
    return dataset is None or "IterableDataset" in (one.__name__ for one in type(dataset).__mro__)


def warn_of_stream(title: str) -> None:
    text.warn_inexact(
        f"{title}: the dataset is a stream that draws from a global random state, so the rest of "
        "this epoch may have other batches than an unbroken run. Give it a generator of its own."
    )
