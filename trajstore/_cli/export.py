"""Write one frame as a file that needs no trajstore.

OUT ends in .keras, .weights.h5, .h5, .npz, .safetensors, .pt or .ckpt; or in / for a SavedModel.
With --format, it is the model as that library saves it, with its trainer's state if it has any.
FRAME is a label, a tag, #POSITION or best:METRIC.
"""

import argparse
import re
from typing import Any

import trajstore
from trajstore._base import optional, text
from trajstore._cli import addresses
from trajstore.errors import UsageError
from trajstore.trajectory.frame import Frame


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    parser.add_argument("frame", metavar="FRAME", nargs="?", help="default: the last")
    configure_output(parser)


def configure_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument(
        "--format",
        choices=("transformers", "lightning", "torch"),
        help="a folder for from_pretrained, a Lightning checkpoint, or a state_dict",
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
    with address.open() as archive:
        frame = archive[-1] if typed is None else addresses.frame_of(archive, typed)
        write(frame, arguments)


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
