import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}


def python(*arguments, cwd=None, check=True, **env):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=600
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def script(code, *arguments, **options):
    return python("-c", textwrap.dedent(code), *arguments, **options)
