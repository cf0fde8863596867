"""The setup of a `Recorder`'s source."""

import contextlib
import re
from dataclasses import replace
from typing import Any

from trajstore._base.containers import leaves
from trajstore._base.types import STATE
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.keras import state as keras_state
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Plain, Walk
from trajstore._frameworks.trees import Absent, Builder
from trajstore._history.stored import StoredFrame
from trajstore._trainers import hyperparameters
from trajstore._trainers.setups import settings, torch_setups
from trajstore._trainers.setups.run_setup import RunSetup

_SCHEDULER = re.compile("LR|Schedule|Plateau|WarmRestarts|Warmup")
# Of the plain values in a source, only these are surely no counters or times.
_HYPERPARAMETER = re.compile(r"(^|[/_.])(lr|learning_rate|weight_decay|momentum)$")


def modules_of(walk: Walk) -> dict[str, Any]:
    return {one.key: one.of.plain for one in walk.receivers if isinstance(one.of, TorchModule)}


def about(walk: Walk) -> dict[str, Any]:
    """Return the config or the hyperparameters of the first model that has any."""
    return next(filter(None, map(hyperparameters.of_model, modules_of(walk).values())), {})


def describe(walk: Walk, source: Any) -> RunSetup:
    modules, setup = modules_of(walk), settings.of_hyperparameters(about(walk))
    if modules:
        seed, random = settings.torch_seed(), settings.torch_random()
    elif walk.models:
        typed = which_keras.seed_of(next(iter(walk.models.values())).root)
        seed, random = (
            {} if typed is None else {settings.SEED: typed},
            settings.python_random(typed),
        )
    else:
        seed, random = {}, None
    effective, notes = dict(setup.settings), {**setup.notes, **seed}
    schedulers = (one for one in leaves(source) if _SCHEDULER.search(type(one).__name__))
    for number, scheduler in enumerate(schedulers):
        effective |= torch_setups.of_schedules(f"schedule {number}", scheduler)
    setup = replace(setup, settings=effective, notes=notes, overridden=overridden(walk))
    return replace(torch_setups.with_modules(setup, modules), random=random)


def overridden(walk: Walk, frame: StoredFrame | None = None) -> dict[str, Any]:
    """Collect the settings that restoring would replace: the source's own, or those in `frame`."""
    found: dict[str, Any] = {}
    stored = None if frame is None else Builder(frame)
    for key, name, part, _ in walk.receivers:
        with contextlib.suppress(Absent, KeyError):  # the frame lacks this part
            if isinstance(part, Stateful) and part.parameters is not None:
                groups = (stored.settings(key) if stored else part.about())["param_groups"]
                found |= torch_setups.of_groups(name or "optimizer", groups)
            elif isinstance(part, Stateful) and _SCHEDULER.search(part.about().get("class", "")):
                found |= torch_setups.of_scheduler(
                    name, stored.value(key) if stored else part.get()
                )
            elif isinstance(part, Plain) and _HYPERPARAMETER.search(name):
                found[name] = hyperparameters.plain(stored.value(key) if stored else part.old)
    for binding in walk.bindings:  # optax's injected ones, and those of Keras's optimizers
        if binding.role == STATE and binding.shape == () and _HYPERPARAMETER.search(binding.name):
            with contextlib.suppress(Absent, KeyError):
                value = stored.stored(binding.key) if stored else binding.read()
                found[binding.name] = hyperparameters.plain(value)
    for key, model in walk.models.items():
        for path, optimizer in keras_state.optimizers(model.root).items():
            if (rate := keras_state.rate_variable(optimizer)) is not None:
                name = "/".join(filter(None, (key, path, "learning_rate")))
                value = to_array(rate) if frame is None else frame.of_role(STATE).get(name)
                found[name] = hyperparameters.plain(value)
    return {name: value for name, value in found.items() if value is not None}
