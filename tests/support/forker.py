"""Imports Keras once, which takes ten seconds, and forks a new process for each request.

It runs nothing else, and imports none of the project: a child knows only what it is told.
"""

import gc
import importlib.util
import json
import os
import runpy
import sys

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
gc.set_threshold(50_000)  # the frameworks make objects by the million
for package in sys.argv[1:]:
    if importlib.util.find_spec(package.partition(".")[0]):  # the oldest releases lack a few
        importlib.import_module(package)
gc.freeze()


def serve():
    """Returns only in a child."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)
    os._exit(0)


request = serve()
answers.close()
for number, path in enumerate(request["outputs"], 1):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
os.chdir(request["cwd"])
sys.argv = request["arguments"]
if sys.argv[0] == "-c":
    sys.path[0], code = "", sys.argv.pop(1)
    main = sys.modules["__main__"] = type(sys)("__main__")
    exec(code, vars(main))
elif sys.argv[0] == "-m":
    sys.path[0], sys.argv = os.getcwd(), sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
