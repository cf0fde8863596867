"""What the callbacks for Lightning and Hugging Face share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._frameworks import loop_states, randomness
from trajstore._frameworks.logs import numbers
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import loaders, torch_values
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._trainers import resume_points, sharded_state
from trajstore._trainers.moments import Moment, MomentLoop
from trajstore._trainers.options import Options
from trajstore._trainers.setups import settings, torch_setups
from trajstore._trainers.setups.resume_check import SetupCheck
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

    def check(self, model: Any, about: Mapping[str, Any], rank: int, ranks: int) -> SetupCheck:
        """Describe a model and the hyperparameters that were found, before anything is restored."""
        options, plain = self.options, TorchModule(model).plain
        setup = settings.with_context(
            settings.of_hyperparameters(about), options.metadata, options.group
        )
        setup = torch_setups.with_modules(replace(setup, ranks=ranks), {"": plain})
        if not sharded_state.is_sharded(options.name, model):
            setup = replace(setup, model={**setup.model, **torch_setups.size_of(plain)})
        return SetupCheck(options.name, plain, setup, rank, "give the trainer no checkpoint")

    def open(
        self, model: Callable[[], Any], resumed: Resumed | None, step: int, wrapper: Any = None
    ) -> MomentLoop:
        """Open the archive for a fit that starts at this step. `wrapper` has the model in it."""
        options, self.options = self.options, replace(self.options, append=True)
        if resumed and not options.append:
            text.notice(f"{options.name}: the run is resumed, so append=False is ignored.")
            options = self.options
        loop = MomentLoop(
            options, self._kind, self._unit, model, resumes=bool(resumed), wrapper=wrapper
        )
        with closing_on_error(loop):
            loop.open()
            history = loop.history if options.resume and not (resumed or step) else None
            if history is not None and resume_points.latest(history) is not None:
                raise UsageError(
                    f"{loop.title}: only the trainer itself can resume. Give it "
                    f"trajstore.{self._kind}.checkpoint({options.name!r}) as its checkpoint."
                )
        return loop

    def begin_without_state(
        self, model: Callable[[], Any], moment: Moment, about: Mapping[str, Any]
    ) -> MomentLoop:
        with closing_on_error(loop := self.open(model, None, moment.step or 0)):
            loop.begin(moment, None, about)
        return loop


@contextlib.contextmanager
def closing_on_error(loop: MomentLoop) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        loop.close(error)
        raise


def finish(loop: MomentLoop) -> None:
    with closing_on_error(loop):
        loop.end(with_state=False)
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

    def enter(self, context: contextlib.AbstractContextManager[Any]) -> None:
        """Stay in a context for as long as the wrappers are in place."""
        self._undo.enter_context(context)

    def remove(self) -> None:
        self._undo.close()


def learning_rate(optimizers: Iterable[Any]) -> dict[str, float]:
    rates = (group.get("lr") for one in optimizers for group in getattr(one, "param_groups", ()))
    return numbers({"learning_rate": next(rates, None)})


class Randomness:
    """The global random states, with the generators that data loaders were given."""

    def __init__(self, find_loaders: Callable[[], Iterable[Any]]) -> None:
        self._loaders = find_loaders

    def _generators(self) -> dict[str, Any]:
        found = {}
        for number, loader in enumerate(self._loaders()):
            for path, owner in loaders.parts_of(loader):
                if hasattr(generator := getattr(owner, "generator", None), "set_state"):
                    found[f"{number}{path}"] = generator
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


def warn_of_persistent_workers(title: str, in_use: Iterable[Any]) -> None:
    if any(getattr(one, "persistent_workers", False) for one in in_use):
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
