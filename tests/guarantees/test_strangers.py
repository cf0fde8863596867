"""Other people's files are left alone, and their archives can do no harm."""

import dataclasses
import io
import json
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest

import trajstore
from tests.support import arrays, faults, processes, training
from trajstore._base import limits
from trajstore._cli import main
from trajstore._formats import frame_json
from trajstore._formats.packed.frames import encoder, tables
from trajstore._formats.packed.log import commits, pages
from trajstore._history.requests import About
from trajstore.errors import DamageError, FormatError, ModelError, UsageError


@pytest.mark.parametrize("mode", "wa")
@pytest.mark.parametrize("kind", ["text", "tar", "npz", "newer"])
def test_what_is_no_archive_of_ours_is_refused_untouched(path, monkeypatch, mode, kind):
    if kind == "tar":
        with tarfile.open(path, "w") as archive:
            archive.addfile(tarfile.TarInfo("thesis.tex"), io.BytesIO())
    elif kind == "npz":
        with open(path, "wb") as file:
            np.savez(file, a=[1])
    elif kind == "newer":
        with monkeypatch.context() as patch:
            patch.setattr(commits, "VERSION", 4)
            arrays.write(path, faults.FRAMES)
    else:
        path.write_text("my only copy")
    before = path.read_bytes()
    with pytest.raises(FormatError, match="format 4" if kind == "newer" else "untouched"):
        trajstore.Trajectory(path, mode)
    assert path.read_bytes() == before


def forge(path, monkeypatch, name, change, frames=faults.FRAMES[:2]):
    """An archive with good checksums, in which `change` has altered the input of `name`."""
    module = frame_json if name == "schema_json" else tables
    real = getattr(module, name)
    with monkeypatch.context() as patch:
        patch.setattr(module, name, lambda *given: change(real, *given))
        patch.setattr(encoder.FrameEncoder, "committed", lambda *_: None)
        arrays.write(path, frames)


def first_tensor(**fields):
    def change(real, schema):
        stored = real(schema)
        stored["tensors"][0].update(fields)
        return stored

    return "schema_json", change


def first_record(tables=(), **fields):
    def change(real, head, records, *rest):
        for field, value in fields.items():
            records[field][0] = value
        return real({**head, "bases": [*tables, *head["bases"]]}, records, *rest)

    return "pack_table", change


DEEP = json.loads("[" * 600 + "]" * 600)
FORGERIES = {
    "a terabyte shape": first_tensor(shape=[2**38]),
    "a hundred axes": first_tensor(shape=[1] * 99 + [100]),
    "a negative size": first_tensor(shape=[-1]),
    "an alias of itself": first_tensor(alias_of=0),
    "a terabyte record": first_record(size=2**40),
    "chunks of nothing": first_record(chunk_bytes=0),
    "a base that comes later": first_record([pages.Ref(2**20, 100, 0)], base_count=1),
    "a wrong digest": first_record(digest=1),
    "deep metadata": (
        "pack_table",
        lambda real, head, *rest: real({**head, "metadata": {"a": DEEP}}, *rest),
    ),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_forged_claims_are_refused_without_allocating(path, monkeypatch, forgery):
    forge(path, monkeypatch, *FORGERIES[forgery], faults.FRAMES[:1])
    tracemalloc.start()
    with pytest.raises(DamageError, match="frame '0'"):
        trajstore.Trajectory(path).get_weights()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 and not trajstore.verify(path).ok


def test_references_that_could_form_a_cycle_are_refused():
    with pytest.raises(ValueError, match="backwards"):
        pages.ref([100, 50, 0], before=100)


def test_overlong_chain_and_page_bomb_are_refused(path, monkeypatch):
    arrays.write(path, arrays.drifting(20))
    with monkeypatch.context() as patch:
        patch.setattr(limits, "CHAIN", 10)
        with pytest.raises(DamageError, match="chain"):
            trajstore.Trajectory(path).get_weights()
    with monkeypatch.context() as patch, trajstore.Trajectory(path, "w") as run:
        patch.setattr(limits, "PAGE_EXPANSION", 10**9)
        run.append({"w": 1}, metadata={"zeros": [0] * 10**6})
    with pytest.raises(DamageError, match="malformed table"):
        trajstore.Trajectory(path).get_weights()


def test_whatever_a_writer_accepts_is_within_the_limits(path):
    zeros = {"w": np.zeros(3_000_000), "text": np.array([b""] * 100_000, object)}
    with trajstore.Trajectory(path, "w") as run:
        run.append(zeros, metadata={"zeros": [0] * 10**6})
        for options in ({"label": "x" * 70_000}, {"metadata": {"a": DEEP}}):
            with pytest.raises(UsageError, match="may take"):
                run.append(zeros, **options)
    arrays.assert_holds(path, [zeros])


def test_commands_print_no_terminal_escapes(path, capsys):
    nasty = "\x1b]0;owned\x07\x9b2J\u202e"
    with trajstore.Trajectory(path, "w", nasty) as run:
        run.append({nasty: np.ones(2)}, nasty, metrics={nasty: 1})
        run.tag(f"{nasty}!")
    for command in ("info", "log", "diff", "verify"):
        for options in ([], ["--json"]):
            assert main([command, str(path), *options]) == 0
    assert main(["diff", str(path), "a", "b"]) == 2
    printed = "".join(capsys.readouterr())
    assert "owned" in printed and not {"\x1b", "\x07", "\x9b", "\u202e"} & set(printed)


def node(module, name, **config):
    return {"module": module, "class_name": name, "config": config, "registered_name": name}


def function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


CONFIGS = {
    "a foreign module": node("canary", "Layer"),
    "a foreign function": node("keras.layers", "Activation", activation=function("canary", "f")),
    "an imported function": node("keras.layers", "Activation", activation=function("os", "getpid")),
    "a builtin": node("keras.layers", "Activation", activation=function("builtins", "print")),
    "a class that is no layer": node("collections", "Counter"),
    "a Keras utility": node(
        "keras.layers", "Activation", activation=function("keras.utils", "get_file")
    ),
    "a name that Keras imported": node("keras.src.layers.layer", "warnings"),
    "a value in disguise": node("canary", "TensorShape"),
    "a Lambda": node("keras.layers", "Lambda", function=function("keras.activations", "relu")),
    "bytecode": {"class_name": "__lambda__", "config": {"value": ["", None, None]}},
    "a vocabulary file": node("keras.layers", "StringLookup", vocabulary="words.txt"),
    "a TensorFlow op": {"class_name": "TFOpLambda", "config": {"function": "io.write_file"}},
}


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize("what", CONFIGS)
def test_config_that_names_code_never_reaches_keras(path, keras, monkeypatch, package, what):
    owner = __import__(package)
    with trajstore.Trajectory(path, "w") as run:
        snapshot = run._run.capturer.snapshot(training.small_model(owner))
        (part,) = snapshot.models
        config = json.loads(part.description.config)
        config["config"]["layers"].append(CONFIGS[what])
        description = dataclasses.replace(part.description, config=json.dumps(config))
        models = (dataclasses.replace(part, description=description),)
        run._run.writer.append(lambda: dataclasses.replace(snapshot, models=models), About("0"))
    (path.parent / "canary.py").write_text("")
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(owner.Sequential, "from_config", lambda *_, **__: pytest.fail("it did"))
    with pytest.raises(ModelError, match=r"safe_mode=False|no modelling class"):
        trajstore.Trajectory(path).load()
    assert "canary" not in sys.modules


@pytest.mark.parametrize("target", ["packed", "salvage", "chunk", "zip", "tar", "csv", "names"])
@pytest.mark.full
def test_fuzzed_parser_raises_only_our_errors(tmp_path, target):
    effort = "-max_total_time=120" if faults.THOROUGH else "-runs=700"
    # The memory cap is in fuzz.py: libFuzzer's own would count what pytest had before the fork.
    caps = ("-timeout=10", "-rss_limit_mb=0", "-verbosity=0", "-print_final_stats=1")
    fuzzer = processes.ROOT / "tests" / "support" / "fuzz.py"
    done = processes.python(fuzzer, target, effort, "-seed=1", *caps, cwd=tmp_path, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr[-500:])[-3000:]
    assert "stat::number_of_executed_units" in done.stderr
