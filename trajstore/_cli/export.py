"""Write one frame as a file that needs no trajstore.

OUT ends in .keras, .weights.h5, .h5, .npz, .safetensors, .pt or .ckpt; or in / for a SavedModel.
With --format, it is the model as that library saves it, with its trainer's state if it has any.
FRAME is a label, a tag, #POSITION or best:METRIC.
With --follow, OUT is a folder for from_pretrained that is kept equal to the newest frame.
"""

import argparse
import re
import time
from typing import Any

import trajstore
from trajstore._base import optional, text
from trajstore._cli import addresses
from trajstore._history import checks
from trajstore._storage.location import Location
from trajstore.errors import MissingFileError, NotFoundError, UsageError
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.trajectory import Trajectory, open_run_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    parser.add_argument("frame", metavar="FRAME", nargs="?", help="default: the last")
    configure_output(parser)
    parser.add_argument(
        "--follow", action="store_true", help="export each new frame, and print when OUT is whole"
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="with --follow: end after so long a wait"
    )


def configure_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument(
        "--format",
        choices=("transformers", "lightning", "torch", "accelerate"),
        help="a folder for from_pretrained, a Lightning checkpoint, a state_dict, or a folder for "
        "load_state",
    )
    parser.add_argument(
        "--merge", action="store_true", help="a PEFT model whole, with its adapter merged"
    )
    parser.add_argument("--part", help="one model of a frame that has several")
    parser.add_argument(
        "--input",
        action="append",
        metavar="NAME:DTYPE:SHAPE",
        help="a SavedModel's input, such as pixels:float32:?,28,28; repeatable",
    )
    parser.add_argument(
        "--unsafe", action="store_true", help="run the archive's pickled code (safe_mode=False)"
    )


def run(arguments: argparse.Namespace) -> None:
    address = addresses.parse(arguments.archive, with_frame=arguments.frame is None)
    typed = address.frame if arguments.frame is None else arguments.frame
    if arguments.follow:
        _follow(address, typed, arguments)
        return
    if arguments.timeout is not None:
        raise UsageError("--timeout goes with --follow.")
    with address.open() as archive:
        frame = archive[-1] if typed is None else addresses.frame_of(archive, typed)
        write(frame, arguments)


def _follow(address: addresses.Address, frame: str | None, arguments: argparse.Namespace) -> None:
    from trajstore._checkpoints import exporting, live_export

    out = Location.of(arguments.out)
    if frame is not None or arguments.format not in (None, "transformers") or arguments.input:
        raise UsageError(
            "--follow keeps a Transformers folder equal to the newest frame. Leave out the frame, "
            "--format and --input."
        )
    exporting.kind_of(out.name, "transformers")
    timeout = checks.timeout(out.name, arguments.timeout)
    how = {"force": arguments.force, "part": arguments.part, "merge": arguments.merge}
    with _once_it_exists(address, timeout) as run:
        for one in live_export.follow(open_run_of(run).history, out, timeout=timeout, **how):
            print(f"{text.printable(arguments.out)}: frame {one.label!r}", flush=True)


def _once_it_exists(address: addresses.Address, timeout: float | None) -> Trajectory:
    """Open an archive that a trainer may be about to create."""
    start, has_told = time.monotonic(), False
    while True:
        try:
            return address.open()
        except (MissingFileError, NotFoundError) as error:
            if timeout is not None and time.monotonic() - start >= timeout:
                raise
            if not has_told:
                text.tell(f"{error} Waiting for it.")
        has_told = True
        time.sleep(0.25)


def write(frame: Frame, arguments: argparse.Namespace) -> None:
    trajstore.export(
        frame,
        arguments.out,
        force=arguments.force,
        input_signature=arguments.input and [_spec(one) for one in arguments.input],
        safe_mode=not arguments.unsafe,
        part=arguments.part,
        format=arguments.format,
        merge=arguments.merge,
    )
    print(f"{text.printable(arguments.out)}: frame {frame.label!r}")


def _spec(typed: str) -> Any:
    found = re.fullmatch(
        r"(\w+):(\w+):[(\[]?((?:(?:\?|none|-1|[0-9]+)[,x]?)*)[)\]]?", typed.replace(" ", ""), re.I
    )
    tf = optional.load("tensorflow", "a SavedModel")
    if not found or not isinstance(getattr(tf, found[2], None), tf.DType):
        raise UsageError(f"expected --input like pixels:float32:?,28,28, found {typed!r}.")
    shape = [int(size) if size.isdigit() else None for size in re.split("[,xX]", found[3]) if size]
    return tf.TensorSpec(shape, found[2], found[1])
