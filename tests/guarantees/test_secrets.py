"""No password, signature or token is stored or shown."""

import argparse
import json
import pathlib
import pickle
import socket

import pytest
import yaml

import trajstore
from tests.support import plain_runs
from trajstore import _secrets
from trajstore._base import secret_files
from trajstore._cli import main
from trajstore.errors import TrajstoreError

SECRET = "s3cr3t-Value-0123"
SECRET_NAMES = ["hf_token", "hub_token", "token", "HF_TOKEN", "use_auth_token", "accessToken"]
SECRET_NAMES += ["wandb_api_key", "apiKey", "aws_secret_access_key", "db.password", "client-secret"]
SECRET_NAMES += ["slack_bot_token", "push_to_hub_token", "credentials", "OPENAI_KEY"]
HARMLESS = {
    "max_tokens": 512,
    "pad_token": "<pad>",
    "eos_token": "endoftext",
    "use_auth_token": True,
}
HARMLESS |= {"hub_token": None, "tokenizer": "bert-base-uncased", "token_type": "wordpiece"}
HARMLESS |= {
    "sort_key": "validation_loss",
    "key": "input_ids",
    "pad_token_id": 0,
    "my_token": "sks",
}
HARMLESS |= {"password_file": "/run/secrets/db", "data": "https://host/set.csv?version=3&split=a"}
HARMLESS |= {"additional_special_tokens": ["<extra_id_0>", "somethinglong"], "unk_token": "[UNK]"}
SECRET_NAMES += ["api_keys", "api_key_openai", "PGPASSWORD", "db_pass", "authtoken", "azure_key"]
HARMLESS |= {"think_token": "THINKING", "token": "character", "session_key": "session_id"}
HARMLESS |= {"use_auth": "false", "null_token": "__null__", "forward_pass": "twice"}
HARMLESS |= {"image": "docker://ubuntu:22.04@sha256:ab12", "repo": "ssh://git@host/a?sort_key=name"}
HARMLESS |= {"chat_template": "{{ f(api_key=key) }}", "cache_key": "0123456789abcdef"}


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_secret_is_masked_at_any_depth_and_the_original_is_unchanged(name):
    given, found = {"a": [{"b": argparse.Namespace(**{name: SECRET, "lr": 0.1})}]}, set()
    result = _secrets.masked(given, found)
    assert vars(result["a"][0]["b"]) == {name: "***", "lr": 0.1} and found == {name}
    assert vars(given["a"][0]["b"])[name] == SECRET


def test_other_settings_are_left_alone():
    assert _secrets.masked(HARMLESS) is HARMLESS


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (f"postgres://me:{SECRET}@db/runs", "postgres://me:***@db/runs"),
        (f"https://host/a?v=1&X-Amz-Signature={SECRET}", "https://host/a?v=1&X-Amz-Signature=***"),
        (f"train.py --lr 1 --hf-token {SECRET} --x", "train.py --lr 1 --hf-token *** --x"),
        (["--hf_token", SECRET, "--name", "first"], ["--hf_token", "***", "--name", "first"]),
        ({"wandb": {"key": SECRET}}, {"wandb": {"key": "***"}}),
        ({"api_keys": {"openai": SECRET}}, {"api_keys": {"openai": "***"}}),
        ({"any_token": "a81f09c2e7b4"}, {"any_token": "***"}),
        ([f"wandb.api_key={SECRET}", "lr=1"], ["wandb.api_key=***", "lr=1"]),
        (f"host=db password={SECRET} --api-key '{SECRET}'", "host=db password=*** --api-key '***'"),
        (json.dumps({"hf_token": SECRET}), '{"hf_token": "***"}'),
        ("https://a81f09c2e7b4@host/repo", "https://***@host/repo"),
        ("hf_" + "aB1" * 12, "***"),
    ],
)
def test_a_secret_inside_another_value(given, expected):
    assert _secrets.masked({"setting": given}) == {"setting": expected}


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_files_of_settings_keep_all_but_their_secrets(protocol):
    settings = {"mode": "password", "out": "x", "hf_token": SECRET, "inner": {"api_key": SECRET}}
    expected = settings | {"hf_token": "***", "inner": {"api_key": "***"}} | HARMLESS
    for name, write, read in [
        ("training_args.bin", lambda value: pickle.dumps(value, protocol), pickle.loads),
        ("adapter_config.json", lambda value: json.dumps(value).encode("utf-8-sig"), json.loads),
        (
            "hparams.yaml",
            lambda value: yaml.dump(value, line_break="\r\n").encode(),
            yaml.safe_load,
        ),
    ]:
        assert read(secret_files.masked(name, write(settings | HARMLESS))) == expected
        assert secret_files.masked(name, write(HARMLESS)) == write(HARMLESS)
        assert secret_files.masked(name, b"\xff no such file") == b"\xff no such file"


def all_that_is_shown(path, capsys):
    report = path.with_name("report.html")
    for command in (["info"], ["info", "--json"], ["compare"], ["compare", "--json"]):
        assert main([*command, str(path)]) == 0
    assert main(["view", str(path), "--html", str(report), "--force"]) == 0
    with trajstore.Trajectory(path, group="a") as run:
        values = run.metadata, run.group_metadata, run.groups["b"].metadata, run[-1].metadata
    assert run_has_its_settings(values[1])
    return f"{capsys.readouterr()} {report.read_text()} {values}"


def run_has_its_settings(metadata):
    return metadata == {"hf_token": "***", "max_tokens": 8, "pad_token": "<pad>"}


@pytest.mark.parametrize("by_an_earlier_release", [False, True])
def test_hyperparameters_are_stored_and_shown_masked(
    path, capsys, monkeypatch, by_an_earlier_release
):
    with monkeypatch.context() as patch:
        if by_an_earlier_release:
            patch.setattr(_secrets, "masked", lambda value: value)
        for group in "ab":
            settings = {"hf_token": SECRET + group, "max_tokens": 8, "pad_token": "<pad>"}
            plain_runs.train(path, 1, group=group, metadata=settings)
            with trajstore.Trajectory(path, "a", group) as run:
                run.append({"w": plain_runs.parts()["w"]}, "last", metadata=settings)
    assert (SECRET.encode() in path.read_bytes()) == by_an_earlier_release
    assert SECRET not in all_that_is_shown(path, capsys)
    for tool in (trajstore.convert, trajstore.recover):
        tool(path, copy := path.with_name("copy.tar"), force=True)
        assert SECRET.encode() not in copy.read_bytes()
        with trajstore.Trajectory(copy, group="a") as run:
            assert run_has_its_settings(run[-1]._stored.reader.metadata)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("'http://me:p@ss@host/a.tar?Sig=x': no", "'http://host/a.tar': no"),
        ("ftp://me:pa/ss@host/a.tar, and more", "ftp://host/a.tar, and more"),
        ("https://TOKEN@host/a.tar?x=1&y=2.", "https://host/a.tar."),
        ("simplecache::https:/me:pw@host/a.tar", "simplecache::https:/host/a.tar"),
        ("http://host:80/a.tar@5 s3://b/a.tar::g@best:loss", None),
        ("is it run.tar@5? No.", None),
    ],
)
def test_urls_in_a_message(text, expected):
    assert str(TrajstoreError(text)) == (expected or text)


@pytest.fixture
def own_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}/run.tar"


def test_errors_about_arguments_have_no_credentials(path, own_address):
    url = f"http://me:{SECRET}@{own_address}?X-Amz-Signature={SECRET}"
    for call in (
        lambda: trajstore.Trajectory(url, "rb"),
        lambda: trajstore.Trajectory(url, group=1),
        lambda: trajstore.Trajectory(pathlib.Path(url), "w"),
        lambda: trajstore.convert(url, path, every=0),
        lambda: trajstore.Recorder(url, {}),
        lambda: trajstore.Recorder(url, {}, periode=1),
        lambda: trajstore.import_checkpoints(url, path),
    ):
        with pytest.raises(TrajstoreError) as raised:
            call()
        assert SECRET not in repr(raised.value) and own_address in str(raised.value)
