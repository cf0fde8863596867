"""Rebuilding a model, with fresh weights, from its stored description."""

import contextlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trajstore._base import text
from trajstore._base.types import Description
from trajstore._formats import keras_configs
from trajstore._frameworks.keras import arguments, upgrade, which_keras
from trajstore._frameworks.keras.budget import Budget, OverBudget, enforced
from trajstore._frameworks.keras.resolve import Resolver, UnresolvedError
from trajstore._frameworks.keras.sharing import Sharing
from trajstore._frameworks.keras.structure import outline
from trajstore.errors import ModelError, TrajstoreError

_BUILD_IT = "Build the model yourself and call `restore(model, frame)`."


def build(
    title: str, description: Description, resolver: Resolver, budget: Budget, share: bool = True
) -> Any:
    """Build a model from its description. Without `share`, a shared layer becomes several."""
    if description.config is None:
        problem = text.printable(description.details.get("problem"))
        raise ModelError(f"{title}: the model had no usable config ({problem}). {_BUILD_IT}")
    framework = description.details.get("framework")
    if framework not in (which_keras.KERAS_3, which_keras.KERAS_2):
        raise ModelError(f"{title}: cannot rebuild a model of {framework!r}. Upgrade trajstore.")
    purpose = f"{title}: rebuilding the model"
    try:
        config = json.loads(description.config)
        if description.details.get("foreign"):
            keras_configs.detach(config)
        if description.details.get("upgrade") and not _wants_keras_2(framework):
            try:
                keras = which_keras.load(which_keras.KERAS_3, purpose)
                upgraded = upgrade.to_keras_3(config, keras)
                return _build(upgraded, description, resolver, keras, budget, share)
            except Exception as error:
                if framework != which_keras.KERAS_2 or isinstance(error, UnresolvedError):
                    raise
                purpose += f", which Keras 3 cannot ({text.first_line(_root_cause(error))}),"
        keras = which_keras.load(framework, purpose)
        return _build_checked(config, description, resolver, keras, budget, share)
    except OverBudget as error:
        raise ModelError(
            f"{title}: cannot rebuild the model: {error}. The config does not belong to these "
            f"weights. {_BUILD_IT}"
        ) from None
    except ModelError as error:
        raise ModelError(f"{title}: cannot rebuild the model: {error}") from None
    except TrajstoreError:
        raise
    except Exception as error:
        raise ModelError(
            f"{title}: the installed Keras cannot rebuild the model, which Keras "
            f"{text.printable(description.details.get('version'))} wrote "
            f"({text.first_line(_root_cause(error))}). {_BUILD_IT}"
        ) from error


def _wants_keras_2(framework: str) -> bool:
    legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    return legacy and framework == which_keras.KERAS_2


def _root_cause(error: BaseException) -> BaseException:
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return error


def _build_checked(
    config: Any,
    description: Description,
    resolver: Resolver,
    keras: Any,
    budget: Budget,
    share: bool,
) -> Any:
    """Build a model, and make sure that a subclass has got the arguments that it had."""
    layers = {layer["path"]: layer for layer in description.details.get("layers", ())}
    spent, problem = budget.spent, None
    if any(layer.get("arguments") for layer in layers.values()):
        with contextlib.suppress(Exception, OverBudget):  # the defaults may yet be right
            likely = arguments.with_likely_arguments(config, layers)
            model = _build(likely, description, resolver, keras, budget, share)
            if (problem := arguments.misfit(model, layers)) is None:
                return model
        budget.spent = spent
    model = _build(config, description, resolver, keras, budget, share)
    if (with_defaults := arguments.misfit(model, layers)) is None:
        return model
    raise ModelError(
        f"its class has no `get_config`, and its arguments could not be worked out: "
        f"{text.printable(problem or with_defaults)}. {_BUILD_IT} Or give the class a `get_config`."
    )


def _build(
    config: Any,
    description: Description,
    resolver: Resolver,
    keras: Any,
    budget: Budget,
    share: bool,
) -> Any:
    known = resolver.custom_objects(config, description.customs, keras)
    layers = {layer["path"]: layer for layer in description.details.get("layers", ())}
    policies = Counter(layer["policy"] for layer in layers.values())
    with (
        keras.utils.custom_object_scope(known),
        _global_policy(keras, max(policies, key=policies.__getitem__, default="float32")),
        warnings.catch_warnings(),
        enforced(budget, keras, config),
    ):
        # Where Keras cannot build a subclass, its layers are built one by one below.
        warnings.filterwarnings("ignore", message=".*(had a build config|unbuilt state)")

        def deserialize(node: Any, more: dict[str, Any]) -> Any:
            with keras.utils.custom_object_scope(more):
                if which_keras.name_of(keras) == which_keras.KERAS_2:
                    return keras.models.model_from_json(json.dumps(node), known | more)
                return keras.saving.deserialize_keras_object(node, known | more, resolver.safe_mode)

        def complete(model: Any) -> None:
            if not which_keras.is_layer(model):
                raise ModelError(f"expected a model in its JSON, found {type(model).__name__}.")
            for path, layer in outline(model):
                if path in layers:
                    _complete(layer, layers[path], keras)

        def start_over(spent: int = budget.spent) -> None:
            budget.spent = spent  # an earlier attempt is garbage by now

        model = None
        if share and (sharing := Sharing(config, description.details, keras)):
            # A class may be unable to take ready-made layers. `check_ties` judges the copies then.
            with contextlib.suppress(Exception):
                model = sharing.build(deserialize, complete, start_over)
        if model is None:
            start_over()
            model = deserialize(config, {})
        complete(model)
    return model


def _complete(layer: Any, described: dict[str, Any], keras: Any) -> None:
    if layer.dtype_policy.name != described["policy"]:
        if which_keras.name_of(keras) == which_keras.KERAS_2:
            layer._set_dtype_policy(described["policy"])
        else:
            layer.dtype_policy = described["policy"]
    build_layer(layer, described)
    # A layer that another makes for itself, as attention does, has its LoRA in no config.
    if "lora" in described and layer.built and not layer.lora_enabled:
        layer.enable_lora(described["lora"]["rank"], lora_alpha=described["lora"]["alpha"])


def build_layer(layer: Any, described: dict[str, Any]) -> None:
    if not layer.built and "build" in described:
        with contextlib.suppress(Exception):  # if a weight is missing for it, `restore` says so
            layer.build_from_config(_shapes(described["build"]))
            layer.built = True


def _shapes(value: Any) -> Any:
    """Turn a build config into plain shapes. Keras's own reader would build any object in it."""
    if isinstance(value, dict):
        if value.get("class_name") == "__tuple__":
            inner = value["config"]
            return tuple(_shapes(inner["value"] if isinstance(inner, dict) else inner))
        return {name: _shapes(item) for name, item in value.items() if name != "class_name"}
    if isinstance(value, list):
        items = [_shapes(item) for item in value]
        return tuple(items) if all(isinstance(item, int | None) for item in items) else items
    return value


@contextlib.contextmanager
def _global_policy(keras: Any, name: str) -> Iterator[None]:
    """Set Keras's global dtype policy for the block, for layers that a subclass makes itself."""
    before = keras.mixed_precision.global_policy()
    if before.name == name or "_from_" in name:  # a quantized policy cannot be global
        yield
        return
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(before)
