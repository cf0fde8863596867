"""Finding each class and function that a config names, without running the archive's code."""

import contextlib
import importlib
import io
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trajstore._base import text
from trajstore._base.types import Custom
from trajstore._formats import keras_configs
from trajstore._frameworks.keras import customs, safety, which_keras
from trajstore.errors import ModelError, UsageTypeError

_TRUST = "If you trust the archive, pass safe_mode=False."
_LAMBDA_TYPES = [f"{field}_type" for field in customs.LAMBDA_FIELDS]


class UnresolvedError(ModelError):
    """A custom object is missing, whichever Keras is asked."""


class Resolver:
    def __init__(self, extra: Any, safe_mode: bool) -> None:
        if not isinstance(safe_mode, bool):
            raise UsageTypeError(f"expected True or False for `safe_mode`, found {safe_mode!r}.")
        self.safe_mode = safe_mode
        try:
            if isinstance(extra, Mapping):
                self._extra = dict(extra)
            else:
                self._extra = {thing.__name__: thing for thing in extra or ()}
        except (TypeError, AttributeError):
            raise UsageTypeError(
                f"expected {{name: class}} or a list for `extra_classes`, "
                f"found {text.brief(extra)}."
            ) from None

    def custom_objects(self, config: Any, stored: Sequence[Custom], keras: Any) -> dict[str, Any]:
        """Return the custom objects that a config needs, and edit it so Keras imports nothing."""
        known = dict(self._extra)
        self._use_pickled_lambdas(config, stored, known)
        for node in keras_configs.nodes(config):
            plain = node["class_name"] in safety.VALUES and not node.get("module")
            if not plain and ("config" in node or "module" in node):
                self._resolve(node, stored, keras, known)
        # Keras 2 names a custom activation by a bare string.
        for custom in stored:
            if custom.name not in known and custom.name in keras_configs.strings(config):
                with contextlib.suppress(ModelError):
                    known[custom.name] = self._find([custom.name], custom.module, custom, keras)
        return known

    def _resolve(
        self, node: dict[str, Any], stored: Sequence[Custom], keras: Any, known: dict[str, Any]
    ) -> None:
        kind, module = node["class_name"], node.get("module")
        if kind == "__lambda__":
            return self._refuse("it holds a Python lambda")
        if kind == "__typespec__":
            if not str(module).startswith("tensorflow.") or "Spec" not in node["spec_name"][-4:]:
                self._refuse(f"it names the foreign module {module!r}")
            return None
        name = str(node["config"] if kind == "function" else kind)
        names = [str(one) for one in (node.get("registered_name"), name) if one]
        custom = next((c for c in stored if c.name in names and module in (None, c.module)), None)
        own = str(module).partition(".")[0] in (which_keras.KERAS_3, which_keras.KERAS_2)
        if own or (module in (None, "builtins") and not custom and name not in known):
            found = safety.builtin(keras, module, name)
            if found is not None or own or (module is None and name in _KERAS_2_INTERNALS):
                return self._vet(node, found, keras, known, own)
        custom = custom or next((c for c in stored if c.name in names), None)
        thing = known.get(name) if name.startswith("<lambda>.") else None
        thing = thing or self._find(names, module or (custom and custom.module), custom, keras)
        # Two modules may each have a class of this name.
        alias = (
            name if known.get(name, thing) is thing or kind == "function" else f"{module}.{name}"
        )
        known[alias] = thing
        for one in names:
            known.setdefault(one, thing)
        if "module" in node:
            node["module"], node["registered_name"] = None, alias
        return None

    def _vet(
        self, node: dict[str, Any], found: Any, keras: Any, known: dict[str, Any], own: bool
    ) -> None:
        if not self.safe_mode:
            return
        if own and found is None:
            raise ModelError(
                f"Keras {keras.__version__} has no modelling class {node['class_name']!r} in "
                f"{node['module']!r}. Install the version that wrote the archive."
            )
        if reason := safety.objection(keras, node, found):
            self._refuse(reason)
        if getattr(found, "__name__", "") == "Lambda":
            arguments = keras_configs.arguments(node)
            function = arguments.get("function")
            name = function.get("config") if isinstance(function, dict) else function
            named = isinstance(name, str) and self._registered([name], keras) is not None
            if not named or "lambda" in [arguments.get(field) for field in _LAMBDA_TYPES]:
                self._refuse(f"its Lambda layer {arguments.get('name')!r} runs stored code")

    def _refuse(self, reason: str) -> None:
        if self.safe_mode:
            raise ModelError(f"{reason}. {_TRUST}")

    def _use_pickled_lambdas(
        self, config: Any, stored: Sequence[Custom], known: dict[str, Any]
    ) -> None:
        if self.safe_mode:
            return
        pickled = {c.name: c for c in stored if c.name.startswith("<lambda>.")}
        for node in keras_configs.nodes(config):
            arguments = keras_configs.arguments(node)
            for field in customs.LAMBDA_FIELDS:
                name = customs.lambda_name(arguments.get("name"), field)
                if name in pickled and (function := self._unpickle(pickled[name], None)):
                    known[name] = function
                    if f"{field}_type" in arguments:
                        arguments[field], arguments[f"{field}_type"] = name, "function"
                    else:
                        arguments[field] = {
                            "class_name": "function",
                            "config": name,
                            "module": None,
                        }

    def _registered(self, names: list[str], keras: Any) -> Any:
        for name in (*names, names[-1].rpartition(">")[2]):
            if name in self._extra:
                return self._extra[name]
        registry = (keras.utils.get_registered_object(name) for name in names)
        return next((thing for thing in registry if thing is not None), None)

    def _find(self, names: list[str], module: Any, custom: Custom | None, keras: Any) -> Any:
        if (thing := self._registered(names, keras)) is not None:
            return thing
        module = module or "__main__"
        qualname = custom.qualname if custom else names[-1]
        thing = _imported(module, qualname, keras)
        if self.safe_mode and not safety.is_model_part(thing):
            thing = None
        edited = bool(
            thing is not None
            and custom
            and custom.python == customs.PYTHON
            and custom.code not in ("", customs.code_digest(thing))
        )
        if not self.safe_mode and (thing is None or edited):
            thing = self._unpickle(custom, keras) or thing or _import(module, qualname, keras)
        elif edited:
            text.warn(
                f"{qualname!r} has changed since it was logged, and the model is built with its "
                "present code. Pass safe_mode=False for the code that is in the archive."
            )
        if thing is None:
            raise UnresolvedError(self._missing(names[-1], module, custom))
        return thing

    def _unpickle(self, custom: Custom | None, keras: Any) -> Any:
        # Another Python's bytecode can crash this one.
        if custom is None or custom.python not in ("", customs.PYTHON):
            return None
        pickled = custom.pickle()
        try:
            return pickled and _Unpickler(pickled, None if custom.python else keras).load()
        except Exception as error:
            text.warn(f"cannot unpickle {custom.name!r}: {text.first_line(error)}")
            return None

    def _missing(self, name: str, module: str, custom: Custom | None) -> str:
        give = f"Pass it, as extra_classes={{{name!r}: ...}}"
        if self.safe_mode:
            other = "or, if you trust the archive, pass safe_mode=False to use its pickled copy"
        elif custom and custom.python not in ("", customs.PYTHON):
            other = f"or load with {custom.python!r}, which pickled it"
        else:
            other = "since the archive has no usable pickle of it"
        return f"it needs {name!r} from module {module!r}. {give}, {other}."


# Keras 2 writes these with no module, and does not export them.
_KERAS_2_INTERNALS = {
    *("Functional", "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "AddLoss", "AddMetric"),
    *("InstanceMethod", "InstanceProperty", "ClassMethod", "Policy"),
}


class _Unpickler(pickle.Unpickler):
    """An unpickler for keras_gtar's pickles, which name inner modules that only Keras 2 has."""

    def __init__(self, data: bytes, keras: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._keras = keras

    def find_class(self, module: str, name: str) -> Any:
        if self._keras and module.startswith(("keras.", "tensorflow.python.keras.")):
            found = safety.builtin(self._keras, None, name)
            if found is not None:
                return found
        return super().find_class(module, name)


def _imported(module: str, qualname: str, keras: Any) -> Any:
    """Find a class or function in a module that is already imported, or return None.

    It is looked up in `vars`, because a lazy module's `getattr` would import things.
    """
    thing: Any = sys.modules.get(module)
    if thing is not None and "<locals>" in qualname:
        twins = {
            kind
            for kind in _subclasses(keras.layers.Layer)
            if (kind.__module__, kind.__qualname__) == (module, qualname)
        }
        return twins.pop() if len(twins) == 1 else None
    for step in qualname.split("."):
        thing = getattr(thing, "__dict__", {}).get(step)
    return thing if isinstance(thing, type) or hasattr(thing, "__code__") else None


def _import(module: str, qualname: str, keras: Any) -> Any:
    with contextlib.suppress(ImportError):
        return getattr(importlib.import_module(module), qualname, None) or _imported(
            module, qualname, keras
        )
    return None


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
