"""The locks in tests/locks are complete, current and tied to no package index."""

import configparser
import importlib.metadata
import os
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import processes

LOCKS = processes.ROOT / "tests/locks"
SYSTEMS = [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")]


def pinned(folder, **environment):
    pins = map(Requirement, (folder / "tests.txt").read_text().splitlines())
    return {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in pins
        if not pin.marker or pin.marker.evaluate(environment)
    }


def test_every_line_is_a_name_and_a_version():
    lines = [line for lock in LOCKS.glob("*.txt") for line in lock.read_text().splitlines()]
    assert len(lines) > 100
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line)] == []


@pytest.mark.parametrize(("platform", "machine"), SYSTEMS)
def test_lock_has_what_the_tests_need_on_every_supported_python(platform, machine):
    setup = configparser.ConfigParser()
    setup.read(processes.ROOT / "setup.cfg")
    lines = setup["options"]["install_requires"] + setup["options.extras_require"]["test-full"]
    needed = [Requirement(line) for line in [*lines.splitlines(), "uv"] if line]
    pythons = re.findall(r"Python :: (3\.[0-9]+)", setup["metadata"]["classifiers"])
    assert len(pythons) >= 4
    for python in pythons:
        where = {"python_full_version": f"{python}.5", "python_version": python}
        where |= {"sys_platform": platform, "platform_machine": machine}
        versions = pinned(LOCKS, **where)
        for one in (one for one in needed if not one.marker or one.marker.evaluate(where)):
            version = versions.get(canonicalize_name(one.name))
            assert version and version in one.specifier, f"{one}: run tests/locks/renew"


def test_installed_versions_are_the_locked_ones():
    versions = pinned(Path(os.environ.get("TRAJSTORE_TEST_LOCKS", LOCKS)))
    for name in ("uv", "pytest", "numpy", "keras", "tensorflow"):
        assert importlib.metadata.version(name) == versions[name]
