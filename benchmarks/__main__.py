"""Measures trajstore against its peers, and prints each result as a Markdown table."""

import argparse
import importlib
import json
import os
import platform
import tempfile
from pathlib import Path

from benchmarks.common import Setup

SECTIONS = (
    "size",
    "speed",
    "pause",
    "capture",
    "sharded",
    "quality",
    "tolerance",
    "fine_tuning",
    "steps",
    "memory",
    "quota",
    "scale",
    "growth",
    "analysis",
    "viewer",
    "parallel",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--quick", action="store_true", help="short runs, and no `parallel`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="cache and plots"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {SECTIONS}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for section in arguments.sections or SECTIONS:
        with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
            setup = Setup(arguments.quick, arguments.seed, arguments.out, Path(scratch).absolute())
            for table in importlib.import_module(f"benchmarks.{section}").measure(setup):
                print(f"\n{table}", flush=True)
                (arguments.out / f"{table.name}.json").write_text(json.dumps(table.rows, indent=1))
                table.plot(arguments.out / f"{table.name}.png")
    print(f"\nPlots and figures are in {arguments.out}/")


if __name__ == "__main__":
    main()
