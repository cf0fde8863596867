"""What a stranger's config may name. Keras's own checks differ by version, so we rely on none."""

import importlib
import re
from typing import Any

from trajstore._formats import keras_configs
from trajstore._frameworks.keras import which_keras

_MODELLING = (
    *("layers", "models", "activations", "initializers", "regularizers", "constraints", "losses"),
    *("metrics", "optimizers", "ops", "dtype_policies", "mixed_precision", "quantizers", "engine"),
    *("legacy.layers", "legacy.losses", "utils.feature_space", "random"),
)
_DEFINED_IN = re.compile(rf"(tf_)?keras\.(src\.)?({'|'.join(_MODELLING)})(\.|$)")
# They load files or pickles, or call whatever they are told to.
_ESCAPES = {
    *("TFSMLayer", "TorchModuleWrapper", "TensorFlowOpLayer"),
    *("InstanceMethod", "InstanceProperty", "ClassMethod"),
}
_TF_OPS = re.compile(
    r"tensorflow\.python\.ops\.(gen_)?(math|array|nn|clip|linalg|special_math|sort|image|signal"
    r"|tensor_getitem|weak_tensor|random|manip|spectral|embedding|bitwise)"
)
# Plain data, which both Kerases spell as if it were a class.
VALUES = {
    *("__tuple__", "__keras_tensor__", "__tensor__", "__numpy__", "__bytes__", "__ellipsis__"),
    *("__slice__", "TensorShape", "TypeSpec", "CompositeTensor"),
}


def builtin(keras: Any, module: str | None, name: str) -> Any:
    """Return Keras's own object of that name, or None."""
    if module in (None, "builtins"):
        spaces = [getattr(keras, space, None) for space in _MODELLING]
        spaces += [keras.optimizers.schedules]
        found = (getattr(space, name, None) for space in spaces)
        return next((one for one in found if callable(one)), None)
    assert module
    path = module.split(".")[1:]
    if not all(step.isidentifier() and not step.startswith("__") for step in (*path, name)):
        return None
    if path[:1] == ["src"] and not _DEFINED_IN.match(module):
        return None
    try:
        return getattr(importlib.import_module(".".join([keras.__name__, *path])), name, None)
    except ImportError:
        return None


def objection(keras: Any, node: dict[str, Any], found: Any) -> str | None:
    """Return why Keras may not safely build this node from `found`, or None if it may."""
    name = getattr(found, "__name__", node["class_name"])
    arguments = keras_configs.arguments(node)
    if name in _ESCAPES or (
        found is not None and not _DEFINED_IN.match(str(getattr(found, "__module__", "")))
    ):
        return f"it uses {name!r}, which can run code or read files"
    if isinstance(found, type) and not hasattr(found, "from_config"):
        return f"it uses {name!r}, which is no part of a model"
    if node["class_name"] == "function" and re.search(
        "load|save|from_(json|config|yaml)|serial", name
    ):
        return f"it uses the function {name!r}, which can run code or read files"
    if isinstance(arguments.get("vocabulary"), str):
        return f"it reads the file {arguments['vocabulary']!r}"
    if name in ("TFOpLambda", "SlicingOpLambda") and not _is_tensor_op(arguments.get("function")):
        return f"it calls tf.{arguments.get('function')!s:.80}, which is not plain arithmetic"
    return None


def _is_tensor_op(path: Any) -> bool:
    found = importlib.import_module("tensorflow")
    if not isinstance(path, str) or "raw_ops" in path:
        return False
    for step in path.split("."):
        found = getattr(found, step, None)  # type: ignore[assignment]
    return bool(_TF_OPS.match(str(getattr(found, "__module__", ""))))


def is_model_part(thing: Any) -> bool:
    """Return whether a config may instantiate this class of the user's, once it is imported."""
    kinds = ("Layer", "Operation", "Loss", "Metric", "Initializer", "Regularizer", "Constraint")
    kinds += ("Optimizer", "OptimizerV2", "LearningRateSchedule")  # type: ignore[assignment]
    return (
        isinstance(thing, type)
        and which_keras.class_inherits(thing, *kinds)
        and not which_keras.is_keras_own(thing)
    )
