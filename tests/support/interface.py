"""Lists what a program may rely on, a line each: python -m tests.support.interface"""

import argparse
import dataclasses
import importlib
import inspect
import tempfile
import typing
from pathlib import Path

import numpy as np

import trajstore
from trajstore._cli import _parser

MODULES = ["", ".callbacks", ".errors", ".plot", ".ray", ".trajectory"]
TRAINERS = [".lightning", ".transformers"]  # which only the full tier can import
MADE_BY_USERS = ("Trajectory", "Logger", "TensorDiff", "Recorder", "Callback", "State")
PROTOCOLS = {"__len__", "__iter__", "__contains__", "__getitem__", "__enter__", "_repr_html_"}


def of_modules(modules):
    for module in (importlib.import_module(f"trajstore{name}") for name in modules):
        names = getattr(module, "__all__", None) or [n for n in vars(module) if n[0] != "_"]
        for name in names:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))


def lines():
    found = {*_commands(), *of_modules(MODULES)}
    with tempfile.TemporaryDirectory() as folder:
        for name, value in _returned(Path(folder)).items():
            found.update(_members(name, type(value)))
            found.update(f"{name}.{one}" for one in vars(value) if one[0] != "_")
    return sorted(found)


def _describe(name, thing):
    yield name
    if isinstance(thing, type) and issubclass(thing, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-1])
    elif isinstance(thing, type):
        yield from _members(name, thing)
        if thing.__name__.endswith(MADE_BY_USERS):
            yield from _arguments(name, thing)
    elif callable(thing):
        yield from _arguments(name, thing)


def _members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    own = {n for base in kind.__mro__ if "trajstore" in base.__module__ for n in vars(base)}
    for member in own:
        if member in PROTOCOLS or member[0] != "_":
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)) and member[0] != "_":
                yield from _arguments(f"{name}.{member}", method)


def _arguments(name, function):
    given = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(given):
        place = "*" if one.kind == one.KEYWORD_ONLY else position
        default = "" if one.default is one.empty else f"={one.default!r}"
        yield f"{name}({place}: {one.name}{default})"


def _returned(folder):
    """Objects that users get, and never make."""
    path = folder / "run.tar"
    np.savez(folder / "epoch_1.npz", w=np.ones(2))
    imported = trajstore.import_checkpoints(folder / "epoch_1.npz", path)
    (damage,) = typing.get_args(typing.get_type_hints(type(trajstore.verify(path)))["damage"])
    with trajstore.Trajectory(path, "a") as run:
        run.handle.writeStr("notes.txt", "mine")
        return {
            "import_checkpoints()": imported,
            "convert()": trajstore.convert(path, folder / "converted.tar"),
            "recover()": trajstore.recover(path, folder / "recovered.tar"),
            "verify()": trajstore.verify(path),
            "verify().damage[]": damage("message"),
            "compare()": trajstore.compare(path),
            "compare()[]": trajstore.compare(path)[0],
            "run": run,
            "run.diff()": run.diff(0, 0),
            "run.diff()[]": run.diff(0, 0)["w"],
            "run.doctor()": run.doctor(),
            "run.stats()": run.stats(),
            "run.groups": run.groups,
            "run.groups[]": run.groups[None],
            "run.attachments": run.attachments,
            "run.handle": run.handle,
            "run.handle.getRecordTypes()[]": run.handle.getRecordTypes()[0],
            "frame.extras": run[0].extras,
            "Logger()": trajstore.Logger(path),
            "GTARLogger()": trajstore.GTARLogger(path),
        }


def _commands():
    yield from _flags("trajstore", parser := _parser())
    (commands,) = (one for one in parser._actions if isinstance(one, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield from _flags(f"trajstore {name}", command)


def _flags(name, parser):
    positional = [one for one in parser._actions if not one.option_strings]
    for one in parser._actions:
        for flag in one.option_strings or [f"argument {positional.index(one)}"]:
            # What takes several takes one too.
            for count in (None, "+") if one.nargs == "+" else (one.nargs,):
                yield f"$ {name} {flag} (takes {count}, default {one.default!r})"
            yield from (f"$ {name} {flag} {choice}" for choice in one.choices or ())


if __name__ == "__main__":
    print(*sorted({*lines(), *of_modules(TRAINERS)}), sep="\n")
