"""The `gtar` package, which writes the classic containers: importing it, and building it."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from types import ModuleType

from trajstore._base import text
from trajstore.errors import MissingPackageError

RELEASE = "1.1.7"
COMMAND = "python -m trajstore install-gtar"


def load(name: str) -> ModuleType:
    try:
        import gtar
    except Exception as error:  # built for NumPy 1, it raises ValueError or ImportError
        raise MissingPackageError(
            f"{name}: writing a .zip, .sqlite or directory needs the gtar package, which does not "
            f"import ({text.first_line(error)}). Build it with: {COMMAND}  (it takes a C++ "
            "compiler). Or write a .tar, which needs nothing."
        ) from None
    return gtar


def install(optimize: bool) -> None:
    """Download, build and install gtar.

    It ships C++ that was generated for NumPy 1, so that is generated anew before compiling.
    """
    pip = ("-m", "pip", "--quiet", "--no-input")
    flags = {} if optimize else {"CFLAGS": "-O0", "CXXFLAGS": "-O0"}
    with tempfile.TemporaryDirectory() as folder:

        def run(step: str, *arguments: str) -> None:
            print(f"{step}...", file=sys.stderr)
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=folder,
                env={**os.environ, **flags},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                tail = "\n".join((done.stdout + done.stderr).splitlines()[-15:])
                raise MissingPackageError(f"{step} failed (gtar needs a C++ compiler):\n{tail}")

        source, direct = f"gtar-{RELEASE}", ("--no-deps", "--no-build-isolation")
        run("Installing the build tools", *pip, "install", "cython", "setuptools", "wheel")
        run("Downloading gtar", *pip, "download", *direct, "--no-binary=gtar", f"gtar=={RELEASE}")
        with tarfile.open(Path(folder, f"{source}.tar.gz")) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder)
        cython = ("-m", "cython", "--cplus", "-I", f"{source}/gtar", f"{source}/gtar/_gtar.pyx")
        run("Generating its C++", *cython)
        run("Compiling", *pip, "install", *direct, "--force-reinstall", f"./{source}")
        run("Importing it", "-c", "import gtar")
