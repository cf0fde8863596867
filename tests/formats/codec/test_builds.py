"""The kernel under sanitizers and on Arm; and the package as a wheel, and without a compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import faults, processes

NATIVE = processes.ROOT / "trajstore/_formats/codec/native"
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror", "-ffp-contract=off", "-fno-math-errno"]
ROUNDS = 30_000 if faults.THOROUGH else 1000
USE = """
import sys, warnings, numpy, trajstore
warnings.simplefilter("error")
assert "site-packages" in trajstore.__file__
frames = numpy.random.default_rng(0).normal(size=(3, 5000)).cumsum(0).astype("f4")
with trajstore.Trajectory("run.tar", "a") as run:
    for frame in frames:
        run.append({"w": frame})
assert (trajstore.Trajectory("run.tar").series("w").reshape(-1, 3, 5000) == frames).all()
print(len(trajstore.Trajectory("run.tar")))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def fuzzer(path, *compiler):
    sources = [processes.ROOT / "tests/support/fuzz_kernel.c", NATIVE / "portable.c"]
    sources += NATIVE.glob("avx*.c")
    run(*compiler, *STRICT, f"-I{NATIVE}", *sources, "-lm", "-o", path)
    return path


def test_no_fault_under_sanitizers_and_the_same_bytes_on_arm(tmp_path):
    checked = ("-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover")
    here = run(fuzzer(tmp_path / "here", "gcc", *checked), ROUNDS)
    assert int(here.split()[1]) > 10 * ROUNDS  # damaged chunks that were refused
    arm = fuzzer(tmp_path / "arm", "aarch64-linux-gnu-gcc", "-O3", "-static")
    assert run("qemu-aarch64", arm, ROUNDS) == here


@pytest.mark.parametrize("compiler", ["gcc", "aarch64-linux-gnu-gcc"])
@pytest.mark.parametrize("abi", [[], ["-DPy_LIMITED_API=0x030B0000"]], ids=["own", "stable"])
def test_module_builds_without_warnings(tmp_path, compiler, abi):
    """Python's headers for x86-64 serve 64-bit Arm too, as its types have the same sizes."""
    include = sysconfig.get_path("include")
    # Debian's pyconfig.h only leads to the one for the compiler's processor.
    multiarch = Path(include).parent / (sysconfig.get_config_var("MULTIARCH") or "")
    own = next(multiarch.glob(f"{Path(include).name}/pyconfig.h"), Path(include, "pyconfig.h"))
    headers = shutil.copytree(include, tmp_path / "include")
    shutil.copy(own, headers)
    abi = abi if sys.version_info >= (3, 11) else []
    # Current compilers refuse a function that is not declared, and older ones only warn.
    flags = ["-O2", *STRICT, "-Werror=implicit-function-declaration", *abi, "-isystem", headers]
    sources = [NATIVE / "module.c"] if compiler == "gcc" else sorted(NATIVE.glob("*.c"))
    run(compiler, *flags, "-shared", "-fPIC", *sources, "-o", tmp_path / "kernel.so")


def test_wheel_needs_no_compiler_and_neither_does_the_source(tmp_path):
    source, uv = tmp_path / "source", [sys.executable, "-m", "uv", "--quiet"]
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(processes.ROOT / "trajstore", source / "trajstore", ignore=built)
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(processes.ROOT / name, source)
    locks = Path(os.environ.get("TRAJSTORE_TEST_LOCKS", processes.ROOT / "tests/locks"))
    pins = "--build-constraints", locks / "build.txt"
    run(*uv, "build", *pins, "--python", sys.executable, source)  # the wheel, from the sdist
    (wheel,), (sdist,) = (list(source.glob(f"dist/*.{end}")) for end in ("whl", "gz"))
    assert "abi3" in wheel.name or sys.version_info < (3, 11)
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith((".c", ".h"))]

    bare = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    bare |= {"CC": str(tmp_path / "no-compiler"), "PATH": str(tmp_path / "nothing")}
    for number, (package, codec) in enumerate([(wheel, "(compiled codec"), (sdist, "(NumPy")], 1):
        tools = tmp_path / f"venv{number}/bin"
        run(sys.executable, "-m", "venv", "--without-pip", tools.parent)
        install = "pip", "install", *pins, "--constraints", locks / "tests.txt"
        run(*uv, *install, "--python", tools / "python", package, env=bare)
        assert codec in run(tools / "trajstore", "--version", env=bare)
        assert run(tools / "python", "-c", USE, cwd=tmp_path, env=bare) == f"{3 * number}\n"


@pytest.mark.parametrize("flag", ["-ffast-math", "-mfpmath=387"])
def test_compiler_that_would_give_other_bytes_is_refused(flag):
    done = subprocess.run(["gcc", flag, "-E", NATIVE / "portable.c"], capture_output=True)
    assert done.returncode and b"strict IEEE 754" in done.stderr
