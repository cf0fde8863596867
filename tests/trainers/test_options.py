"""The recorders' options are defined once, and their private names are all checked."""

import ast
import dataclasses
import importlib
import inspect
import typing

import pytest

import trajstore
from tests.support import processes
from trajstore._trainers import options
from trajstore.errors import UsageTypeError


def test_keywords_have_the_types_of_the_options():
    defined = {one.name: one.type for one in dataclasses.fields(options.Options)}
    del defined["filename"]
    assert options.RecorderKeywords.__annotations__ == defined


@pytest.mark.parametrize("name", ["Logger", "Recorder"])
def test_help_shows_each_option_with_its_default(name):
    recorder = getattr(trajstore, name)
    assert inspect.signature(recorder).parameters["keep_states"].default == 1
    assert "\n    keep_states: How many" in recorder.__doc__
    assert typing.get_type_hints(recorder.__init__)["keep_states"] is int


def test_a_mistyped_option_is_named(path):
    with pytest.raises(UsageTypeError, match=r"no option 'tolerence'\. Did you mean 'tolerance'"):
        trajstore.Logger(path, tolerence=0.1)
    with pytest.raises(UsageTypeError, match="no option 'sharded'"):
        trajstore.Logger(path, sharded=True)


@pytest.mark.parametrize("trainer", ["keras", "lightning", "transformers"])
def test_each_private_name_of_a_trainer_is_listed(trainer):
    folder, used = processes.ROOT / "trajstore/_trainers" / trainer, set()
    for file in folder.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.Constant) and str(node.value).isidentifier():
                used.add(str(node.value))
    private = {one for one in used if one[0] == "_" and one[1:2].isalpha()}
    ours = {one for one in private if one.startswith(("_trajstore", "_epoch_", "_getframe"))} | {
        "_step"
    }  # a metric's suffix
    module = importlib.import_module(f"trajstore._trainers.{trainer}.internals")
    listed = repr([value for name, value in vars(module).items() if name.isupper()])
    assert {
        one for one in private - ours if f"{one}'" not in listed and f"{one}." not in listed
    } == set()
