import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PACKAGES = {
    "tensorflow": ["tensorflow", "keras", "tf_keras"],
    "trainers": [
        *("lightning", "transformers.trainer", "transformers.models.bert.modeling_bert", "peft"),
        *("torch._dynamo", "torch.distributed.fsdp"),
        *("deepspeed", "bitsandbytes", "torchao"),  # which Accelerate and PEFT import if they can
    ],
}


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}


@functools.cache
def _forker(backend):
    packages = _PACKAGES.get(backend, ["keras"])
    command = [sys.executable, Path(__file__).with_name("forker.py"), *packages]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=environment(KERAS_BACKEND=backend), text=True, **pipes)


def _forked(backend, arguments, cwd):
    with tempfile.TemporaryDirectory() as folder:
        outputs, forker = [f"{folder}/out", f"{folder}/err"], _forker(backend)
        request = {"arguments": arguments, "cwd": str(cwd or os.getcwd()), "outputs": outputs}
        print(json.dumps(request), file=forker.stdin, flush=True)
        status = int(forker.stdout.readline())
        return subprocess.CompletedProcess(
            arguments, status, *(Path(o).read_text() for o in outputs)
        )


def python(*arguments, cwd=None, check=True, keras=None, **env):
    """With `keras`, the name of a backend, the new process starts with that imported.

    "trainers" stands for PyTorch, Lightning and Transformers, without Keras.
    """
    arguments = list(map(str, arguments))
    if keras:
        done = _forked(keras, arguments, cwd)
    else:
        options = {"env": environment(**env), "capture_output": True, "text": True, "timeout": 600}
        done = subprocess.run([sys.executable, *arguments], cwd=cwd, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def script(code, *arguments, **options):
    return python("-c", textwrap.dedent(code), *arguments, **options)
