"""Wrote loops-2/: a PyTorch loop, alone and sharded; segments; an imported folder; late results."""

import json
import os
import shutil
from pathlib import Path

import numpy as np

import trajstore
from tests.support import arrays, golden, hugging_face, ranks

os.mkdir("loops-2")
os.chdir("loops-2")
golden.loop("alone.tar", 2)
ranks.run(2, golden.loop, os.path.abspath("sharded.tar"), 2, "fsdp2")
truth = {"losses": golden.loop("unbroken.tar", 4)}

arrays.write("segments.tar", arrays.drifting(2, shapes={"w": (300,)}), "x", segmented=True)
with trajstore.Trajectory("segments.tar", "a") as run:
    run.append({"w": np.ones(300, "f4")})
    run.annotate("1", {"test_accuracy": 0.5}, {"split": "test"})

hugging_face.trainer(max_steps=2).train()
trajstore.import_checkpoints("out", "imported.tar")
truth["files"] = sorted(os.listdir("out/checkpoint-2"))
shutil.rmtree("out")
for leftover in Path().glob("unbroken.tar*"):
    leftover.unlink()
truth |= {name: golden.contents(name) for name in golden.LOOPS}
Path("truth.json").write_text(json.dumps(truth))
