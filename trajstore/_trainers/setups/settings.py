"""Sorting a script's hyperparameters by what a change of each would mean to a resumed run."""

import contextlib
import functools
import inspect
import os
import random
import re
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._base.types import checksum
from trajstore._frameworks import trials
from trajstore._trainers import hyperparameters
from trajstore._trainers.setups.run_setup import RunSetup

SEED = "the random seed"
# These differ between two starts of one job, or only say how long to train and what to log.
_INCIDENTAL = re.compile(
    r"\b(log|logs|logging|logger|save|checkpoint|ckpt|print|verbose|progress|tqdm|report|debug|eval"
    r"|workers?|threads|devices?|cuda|cpu|gpus?|nodes?|local rank|world|port|host|pid|job|attempt"
    r"|restarts?|resume|id|name|dir|path|file|folder|root|url|out|output|cache|pin|prefetch|wandb"
    r"|hub|version|date|time|timestamp|started|commit|git|sha|notes?|comment|description|tags?"
    r"|patience|ddp|fsdp|compile|checkpointing|dataloader|do|token)\b"
    r"|^((max|min|num|n|total|train|training) )*(epochs?|steps|iters|iterations)$|^rank$"
)
_REGULARIZING = re.compile(r"\b(drop|dropout|mask|masking|lr|decay)\b")  # as in drop_path_rate
_SOURCE = re.compile(r"(model|base|backbone|pretrained|data|dataset) (name|path)$|name or path$")
# Weights of the same shapes compute something else with other values of these.
_OF_THE_MODEL = {"model_type", "hidden_act", "activation_function", "num_attention_heads", "n_head"}
_OF_THE_MODEL |= {"num_key_value_heads", "peft_type", "r", "lora_alpha", "use_rslora"}
_OF_THE_OPTIMIZER = {"learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"}
_EFFECTIVE = {"per_device_train_batch_size", "lr_scheduler_type", "optim"}
_FRESH = 623  # the least position of a Mersenne Twister that has just been seeded
_TYPED_SEEDS = 2**32  # PyTorch's own choice of a seed is all but certain to be larger


def flattened(values: Mapping[str, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each number and text in nested JSON, with its path."""
    for name, value in values.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from flattened(value, f"{start}{name}.")
        elif not isinstance(value, list) or len(value) <= 16:
            yield f"{start}{name}", value


def _words(path: str) -> str:
    return " ".join(re.findall("[a-z]+", path.rpartition(".")[2].lower()))


def matters(path: str) -> bool:
    words = _words(path)
    return bool(_REGULARIZING.search(words) or not _INCIDENTAL.search(words))


def numbers_in(values: Mapping[str, Any] | None, start: str) -> dict[str, Any]:
    """Pick the numbers that may affect training, such as that of a fold."""
    found = flattened(hyperparameters.plain(values or {}), start)
    return {path: one for path, one in found if isinstance(one, int | float) and matters(path)}


def of_function(title: str, function: Any) -> dict[str, Any]:
    """Collect the numbers that a function such as a schedule is made of, without calling it."""
    given: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        given, function = {**function.keywords, **given}, function.func
    if not isinstance(function, types.FunctionType):
        return {}
    with contextlib.suppress(ValueError):  # a variable of its closure is not assigned yet
        around = inspect.getclosurevars(function)
        parameters = inspect.signature(function).parameters.items()
        defaults = {name: one.default for name, one in parameters}
        given = {**around.globals, **around.nonlocals, **defaults, **given}
    numbers = {name: one for name, one in given.items() if isinstance(one, int | float)}
    written = [one for one in function.__code__.co_consts if isinstance(one, int | float)]
    return numbers_in(numbers, f"{title} ") | {f"the numbers in {title}": written}


def of_hyperparameters(about: Mapping[str, Any]) -> RunSetup:
    """Sort what a recorder has found: a config, `hparams` and a Trainer's arguments."""
    parts: dict[str, dict[str, Any]] = {"model": {}, "overridden": {}, "settings": {}, "notes": {}}
    for path, value in flattened(about):
        kind, name = path.partition(".")[0], path.rpartition(".")[2]
        if kind in ("config", "peft_config") and name in _OF_THE_MODEL:
            parts["model"][path] = value
        elif kind == "training_arguments" and name in _OF_THE_OPTIMIZER:
            parts["overridden"][path] = value
        elif isinstance(value, str) and _SOURCE.search(_words(path)):
            # A loaded model is known by its weights, whatever its folder is called now.
            if not kind.endswith("config"):
                parts["notes"][path] = os.path.basename(value.rstrip("/"))
        elif name in _EFFECTIVE or (isinstance(value, int | float) and matters(path)):
            parts["settings"][path] = value
        elif value is not None and matters(path) and kind.endswith("hyper_parameters"):
            parts["notes"][path] = value
    return RunSetup(parts["model"], parts["overridden"], parts["settings"], parts["notes"])


def with_context(setup: RunSetup, metadata: Mapping[str, Any] | None, group: Any) -> RunSetup:
    """Add the numbers in a recorder's `metadata`, and the hyperparameters of its trial."""
    trial = trials.current() if group is trials.AUTO else None
    searched = hyperparameters.plain(trial.values) if trial else {}
    return replace(
        setup,
        model={**setup.model, **{f"hyperparameter {k}": one for k, one in searched.items()}},
        notes={**setup.notes, **numbers_in(metadata, "metadata.")},
    )


def torch_seed() -> dict[str, int]:
    """Return the seed that the script has given PyTorch. A restored state takes its place."""
    seed = sys.modules["torch"].initial_seed() if "torch" in sys.modules else _TYPED_SEEDS
    return {SEED: seed} if seed < _TYPED_SEEDS else {}


def torch_random() -> str | None:
    """Digest PyTorch's random state, unless it was seeded only after the model had been made."""
    torch = sys.modules["torch"]
    state, unused = torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed())
    return None if state.equal(unused.get_state()) else f"{checksum(state.numpy()):016x}"


def numpy_random() -> str | None:
    """Digest NumPy's global random state, unless nothing has been drawn from it."""
    state = np.random.get_state(legacy=False)["state"]
    is_unused = not isinstance(state, dict) or state.get("pos", _FRESH) >= _FRESH
    return None if is_unused else f"{checksum(state['key']):016x}"


def python_random(seed: int | None) -> str | None:
    """Digest Python's random state, from which Keras seeds its layers, on the same condition."""
    state = random.getstate()
    is_unused = isinstance(seed, int) and state == random.Random(seed).getstate()
    return None if is_unused else f"{checksum(repr(state).encode()):016x}"
