"""Finding the checkpoints among files, folders and patterns."""

import contextlib
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trajstore._base import text
from trajstore._import.readers import arrays, hdf5, tensorflow
from trajstore._import.readers.checkpoint import Checkpoint
from trajstore.errors import FormatError, MissingFileError, MissingPackageError

_Reader = Callable[[Sequence[Path]], Checkpoint]
_READERS: dict[str, _Reader] = {
    ".keras": hdf5.read_keras,
    **dict.fromkeys((".weights.h5", ".h5", ".hdf5"), hdf5.read_h5),
    ".npz": arrays.read_npz,
    ".safetensors": arrays.read_safetensors,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pth.tar", "_model.bin"), arrays.read_torch),
    ".index": tensorflow.read_checkpoint,
}
KINDS = ".keras, .h5, .npz, .safetensors, .pt, TensorFlow checkpoints and SavedModels"
_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.safetensors")
_TF_DATA = re.compile(r"(.*)\.data-[0-9]+-of-[0-9]+")


@dataclass(frozen=True)
class Found:
    name: str  # what tells it from the others; without a suffix
    path: Path
    files: tuple[Path, ...]
    reader: _Reader

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def read(self) -> Checkpoint:
        try:
            checkpoint = self.reader(self.files)
            if not checkpoint.snapshot.arrays:
                raise ValueError("it holds no weights")
        except MissingPackageError:
            raise
        except Exception as error:  # each library has errors of its own
            raise FormatError(
                f"{self.path}: cannot read this checkpoint ({text.first_line(error)}). "
                "Move it away, or leave it out of the pattern."
            ) from error
        return checkpoint


def discover(sources: Iterable[str], ignore: str) -> tuple[list[Found], list[Path]]:
    """The checkpoints, and the files that are none."""
    paths: list[Path] = []
    for source in map(os.path.expanduser, sources):
        named = [path for path in (source, f"{source}.index") if os.path.exists(path)][:1]
        if not (matches := named or sorted(glob.glob(source, recursive=True))):
            raise MissingFileError(f"{source}: there is no such file, and nothing matches it.")
        if named and os.path.isdir(source) and not _saved_model(Path(source)):
            paths += sorted(Path(source).iterdir())
        else:
            paths += map(Path, matches)
    unique = {os.path.abspath(path): path for path in paths if os.path.realpath(path) != ignore}
    found, strays = _sort_out(list(unique.values()), look_inside=True)
    if len({one.name for one in found}) < len(found):  # epoch3/model.pt, epoch4/model.pt
        parents = [one.path.absolute().parent for one in found]
        folders = list(map(str, parents))
        with contextlib.suppress(ValueError):  # they are on several drives
            top = os.path.commonpath(parents)
            folders = [os.path.relpath(parent, top) for parent in parents]
        found = [
            replace(one, name=os.path.normpath(f"{folder}/{one.name}").replace(os.sep, "/"))
            for one, folder in zip(found, folders, strict=True)
        ]
    return found, strays


def single(name: str) -> Found | None:
    """The one checkpoint that has this name, if it is one's."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return _saved_model(path) or _only_checkpoint(path)
    files = [one for one in (path, Path(f"{path}.index")) if one.is_file()][:1]
    if files and (shard := _SHARD.fullmatch(path.name)):
        files = sorted(path.parent.glob(f"{glob.escape(shard[1])}-*-of-{shard[3]}.safetensors"))
    return next(iter(_sort_out(files, look_inside=False)[0]), None)


def _sort_out(paths: list[Path], *, look_inside: bool) -> tuple[list[Found], list[Path]]:
    found, strays = [], []
    shards = defaultdict(list)
    for path in paths:
        suffix = next((one for one in _READERS if path.name.lower().endswith(one)), None)
        if path.is_dir():
            one = _saved_model(path) or (_only_checkpoint(path) if look_inside else None)
            found.append(one) if one else strays.append(path)
        elif path.name.startswith(".") or not suffix:
            if not _belongs_to_a_checkpoint(path):
                strays.append(path)
        elif shard := _SHARD.fullmatch(path.name):
            shards[path.parent / shard[1], int(shard[3])].append(path)
        else:
            name = path.name[: -len(suffix)]
            data = path.parent.glob(f"{glob.escape(name)}.data-*") if suffix == ".index" else ()
            found.append(Found(name, path, (path, *data), _READERS[suffix]))
    for (stem, count), files in shards.items():
        if len(files) != count:
            raise FormatError(f"{stem}: expected {count} shards, found {len(files)}.")
        found.append(Found(stem.name, stem, tuple(files), arrays.read_safetensors))
    return found, strays


def _belongs_to_a_checkpoint(path: Path) -> bool:
    data = _TF_DATA.fullmatch(path.name)
    listing = path.name == "checkpoint" or path.name.endswith(".safetensors.index.json")
    return listing or bool(data and (path.parent / f"{data[1]}.index").exists())


def _saved_model(folder: Path) -> Found | None:
    graph = folder / "saved_model.pb"
    if not graph.is_file():
        return None
    rest = (path for path in folder.rglob("*") if path.is_file() and path != graph)
    return Found(folder.absolute().name, folder, (graph, *rest), tensorflow.read_saved_model)


def _only_checkpoint(folder: Path) -> Found | None:
    """A folder such as checkpoint-500, which holds the weights among other things."""
    if folder.name.startswith("."):
        return None
    inside, _ = _sort_out(sorted(folder.iterdir()), look_inside=False)
    if len(inside) > 1:
        inside = [one for one in inside if one.name in ("model", "pytorch", "weights")]
    return replace(inside[0], name=folder.name) if len(inside) == 1 else None
