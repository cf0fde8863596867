"""The settings of PyTorch's modules, optimizers and schedulers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from trajstore._frameworks.torch import tensors
from trajstore._trainers import hyperparameters
from trajstore._trainers.setups import settings
from trajstore._trainers.setups.run_setup import RunSetup

# These choose a kernel, and so may follow the machine.
_NOT_OF_THE_RUN = {"params", "param_names", "name", "foreach", "fused", "capturable"}
_NOT_OF_THE_RUN |= {"differentiable"}
_SCHEDULERS_OWN = {"last_epoch", "_step_count", "_last_lr", "base_lrs", "verbose", "_is_initial"}
_SCHEDULERS_OWN |= {"_get_lr_called_within_step"}


def with_modules(setup: RunSetup, modules: Mapping[str, Any]) -> RunSetup:
    """Add what the modules' weights do not tell: their activations, dropout and own numbers."""
    model, effective, notes = dict(setup.model), dict(setup.settings), dict(setup.notes)
    for key, module in modules.items():
        title, every = key or "the model", list(module.modules())
        kinds = {type(one) for one in every}
        model[f"the kinds of activation in {title}"] = sorted(
            kind.__name__ for kind in kinds if kind.__module__ == "torch.nn.modules.activation"
        )
        rates = {one.p for one in every if "Dropout" in type(one).__name__ and hasattr(one, "p")}
        effective[f"the dropout of {title}"] = sorted(hyperparameters.plain(list(rates)))
        own = {k: v for k, v in vars(module).items() if type(v) is float or type(v) is int}
        notes |= settings.numbers_in({k: v for k, v in own.items() if k[0] != "_"}, f"{title}.")
    return replace(setup, model=model, settings=effective, notes=notes)


def size_of(module: Any) -> dict[str, int]:
    """Count a module's weights, unless some are still to be made."""
    parameters = list(module.parameters())
    if not all(map(tensors.has_values, parameters)):
        return {}
    return {"the number of weights": sum(one.numel() for one in parameters)}


def of_groups(title: str, groups: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Collect the settings in an optimizer's groups of parameters."""
    found: dict[str, Any] = {}
    for number, group in enumerate(groups):
        owner = f"{title} group {number}" if number else title
        # A scheduler changes the rate, but keeps the one that it began with.
        left_out = _NOT_OF_THE_RUN | ({"lr"} if "initial_lr" in group else set())
        own = {name: value for name, value in group.items() if name not in left_out}
        found |= _numbers(owner, own)
    return found


def of_scheduler(title: str, state: Any) -> dict[str, Any]:
    """Collect the settings in a scheduler's `state_dict`, which restoring would replace."""
    if not isinstance(state, Mapping) or "last_epoch" not in state:
        return {}
    own = {k: sorted(v) if k == "milestones" else v for k, v in state.items()}
    found = _numbers(title, own).items()
    return {k: v for k, v in found if k.replace(" ", ".").rpartition(".")[2] not in _SCHEDULERS_OWN}


def of_schedules(title: str, scheduler: Any) -> dict[str, Any]:
    """Collect the numbers in a `LambdaLR`'s functions, which no state holds."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # which Accelerate has wrapped
    found: dict[str, Any] = {}
    for number, function in enumerate(getattr(scheduler, "lr_lambdas", ())):
        found |= settings.of_function(f"{title} group {number}" if number else title, function)
    return found


def _numbers(title: str, values: Mapping[str, Any]) -> dict[str, Any]:
    def is_numeric(value: Any) -> bool:
        return all(isinstance(one, int | float) for one in value) if type(value) is list else False

    found = settings.flattened(hyperparameters.plain(values), f"{title} ")
    return {name: one for name, one in found if isinstance(one, int | float) or is_numeric(one)}


def of_optimizers(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> dict[str, Any]:
    """Collect the settings of a trainer's optimizers and schedulers."""
    found: dict[str, Any] = {}
    for number, optimizer in enumerate(optimizers):
        title = f"optimizer {number}" if number else "optimizer"
        found[title] = type(getattr(optimizer, "optimizer", optimizer)).__name__
        found |= of_groups(title, optimizer.param_groups)
    for number, scheduler in enumerate(schedulers):
        title = f"scheduler {number}" if number else "scheduler"
        found |= {title: type(scheduler).__name__} | of_scheduler(title, scheduler.state_dict())
    return found
