"""Writing the files that a frame keeps as bytes, such as a tokenizer's."""

import itertools
import os

from trajstore._base import nesting, secret_files
from trajstore._base.paths import stays_inside
from trajstore._frameworks.trees import Builder
from trajstore.errors import FormatError


def inside(folder: str, name: str, title: str) -> str:
    """Return the path in `folder` for a name from an archive, refusing one that leads outside."""
    if not stays_inside(name) or os.path.splitdrive(name)[0]:
        raise FormatError(f"{title} has a file {name!r}, which would lie outside the folder.")
    os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
    return path


def write_kept(stored: Builder, name: str, folder: str) -> None:
    keys = (nesting.file_key(name, number) for number in itertools.count())
    slots = [stored.slots[key] for key in itertools.takewhile(stored.slots.__contains__, keys)]
    with open(inside(folder, name, stored.frame.title), "wb") as file:
        for slot in slots:
            piece = stored.frame.reader.read([slot])[0].item()
            # An earlier release imported a file of settings with its secrets.
            file.write(secret_files.masked(name, piece) if len(slots) == 1 else piece)
