import json

from tests.support import processes


def test_quick_mode_runs_every_peer(tmp_path):
    processes.python(
        "-m", "benchmarks", "--quick", "--out", tmp_path, cwd=processes.ROOT, keras="tensorflow"
    )
    sizes, pauses = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("size", "blocked"))
    assert sizes["trajstore, lossless"]["finetune"] > sizes["ZipNN"]["finetune"] > 1
    assert {"ModelCheckpoint", "OrbaxCheckpoint (async)", "Logger"} <= set(pauses)
    assert (tmp_path / "size.png").stat().st_size > 5000
