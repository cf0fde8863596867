import json

from tests.support import processes


def test_quick_mode_runs_every_peer(tmp_path):
    processes.python(
        "-m", "benchmarks", "--quick", "--out", tmp_path, cwd=processes.ROOT, keras="tensorflow"
    )
    sizes, pauses = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("size", "blocked"))
    assert sizes["trajstore, lossless"]["finetune"] > sizes["ZipNN"]["finetune"] > 1
    assert {"ModelCheckpoint", "OrbaxCheckpoint (async)", "Logger"} <= set(pauses)
    findings = json.loads((tmp_path / "doctor.json").read_text())
    assert [row["finetune"] for row in findings.values()] == [0, 0, 0]
    chosen = json.loads((tmp_path / "tolerance.json").read_text())
    assert chosen["largest move in accuracy, on the data that chose (points)"]["finetune"] <= 0.2
    added = json.loads((tmp_path / "memory_of_writing.json").read_text())["added memory, MB"]
    assert 0 < added["max_memory=300MB"] <= 300
    assert (tmp_path / "size.png").stat().st_size > 5000
