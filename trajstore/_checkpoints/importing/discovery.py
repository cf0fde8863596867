"""Finding the checkpoints among files, folders and patterns."""

import contextlib
import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from trajstore._base import text
from trajstore._base.keys import join
from trajstore._checkpoints.formats import arrays, distributed, keras, orbax, tensorflow
from trajstore._checkpoints.importing import kinds, order
from trajstore._checkpoints.importing.found import STATE_FILE, TRAINER_STATE, FoundCheckpoint
from trajstore.errors import FormatError, MissingFileError

_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(\.safetensors|\.bin)")
_TF_DATA = re.compile(r"(.*)\.data-[0-9]+-of-[0-9]+")
_USUAL = ("model", "pytorch", "pytorch_model", "adapter", "adapter_model", "weights")
_BESIDE_A_MODEL = ("config.json", "adapter_config.json", TRAINER_STATE, "optimizer.pt")
_OF_AN_ARCHIVE = (".state-", ".segments", ".ranks", ".download-")
_DEPTH = 3  # as from lightning_logs down to its checkpoints


@dataclass
class Listing:
    found: list[FoundCheckpoint] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)  # files and folders that are no checkpoints
    broken: list[FormatError] = field(default_factory=list)  # those that lack a part, so far


def discover(sources: Sequence[str], ignore: str) -> Listing:
    """Find the checkpoints in the sources. `ignore` is the archive, which may lie among them."""
    paths: list[Path] = []
    lone: list[FoundCheckpoint] = []
    for source in map(os.path.expanduser, sources):
        named = [path for path in (source, f"{source}.index") if os.path.exists(path)][:1]
        if not (matches := named or sorted(glob.glob(source, recursive=True))):
            raise MissingFileError(f"{source}: there is no such file, and nothing matches it.")
        if not (named and os.path.isdir(source)):
            paths += map(Path, matches)
        elif one := _lone_folder(Path(source), ignore):
            lone.append(one)
        else:
            paths += sorted(Path(source).iterdir())
    unique = {os.path.abspath(path): path for path in paths if not _is_archive(path, ignore)}
    listing = _search(list(unique.values()), ignore, _DEPTH)
    if len(sources) > 1:  # whoever names several folders means them as one run
        listing.found = [replace(one, run=()) for one in listing.found]
    found = lone + listing.found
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
    return replace(listing, found=found)


def single(name: str) -> FoundCheckpoint | None:
    """Return the checkpoint at this path, or None if there is none."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return _folder(path, "")
    files = [one for one in (path, Path(f"{path}.index")) if one.is_file()][:1]
    if files and (shard := _SHARD.fullmatch(path.name)):
        files = sorted(path.parent.glob(f"{glob.escape(shard[1])}-*-of-{shard[3]}{shard[4]}"))
    listing = _files(files)
    for error in listing.broken:
        raise error
    return next(iter(listing.found), None)


def _is_archive(path: Path, archive: str) -> bool:
    own = os.path.realpath(path)
    return bool(archive) and (
        own == archive or own.startswith(tuple(archive + one for one in _OF_AN_ARCHIVE))
    )


def _search(paths: list[Path], ignore: str, depth: int) -> Listing:
    files = [path for path in paths if not path.is_dir()]
    listing = _files(files)
    for path in (path for path in paths if path.is_dir()):
        try:
            one = _folder(path, ignore)
        except FormatError as error:
            listing.broken.append(error)
        else:
            listing.found.append(one) if one else listing.strays.append(path)
    if not listing.found and not listing.broken:
        listing = _files(files, by_content=True)
        for path in (path for path in paths if path.is_dir()):
            is_open = depth and not path.name.startswith(".") and orbax.UNFINISHED not in path.name
            inner = _search(sorted(path.iterdir()), ignore, depth - 1) if is_open else Listing()
            listing.found += [_inside(path, one) for one in inner.found]
            listing.broken += inner.broken
            listing.strays += inner.strays if inner.found or inner.broken else [path]
    return replace(listing, found=_with_companions(listing.found))


def _inside(folder: Path, one: FoundCheckpoint) -> FoundCheckpoint:
    """Note the folder as the checkpoint's run, unless its name counts epochs or steps."""
    return one if order.is_counted(folder.name) else replace(one, run=(folder.name, *one.run))


def _files(paths: list[Path], by_content: bool = False) -> Listing:
    """Sort files into checkpoints and others. `by_content` opens those with unknown names."""
    listing, shards, indices = Listing(), defaultdict(list), dict[Path, None]()
    for path in paths:
        suffix = kinds.suffix_of(path)
        if path.name.startswith("."):
            listing.strays.append(path)
        elif shard := _SHARD.fullmatch(path.name):
            shards[path.parent / shard[1], int(shard[3]), shard[4]].append(path)
        elif index := (path if suffix == keras.INDEX else keras.index_of(path)):
            indices[index] = None
        elif suffix == ".index":
            name = path.name[: -len(suffix)]
            data = sorted(path.parent.glob(f"{glob.escape(name)}.data-*"))
            graph = {"graph.meta": meta} if (meta := path.with_suffix(".meta")).is_file() else {}
            listing.found.append(
                FoundCheckpoint(name, path, (path, *data), kinds.BY_SUFFIX[suffix], graph)
            )
        elif suffix:
            reader = kinds.by_content(path) or kinds.BY_SUFFIX[suffix]
            listing.found.append(FoundCheckpoint(path.name[: -len(suffix)], path, (path,), reader))
        elif (by_content or path.suffix == ".zip") and (known := kinds.by_content(path)):
            listing.found.append(
                FoundCheckpoint(re.sub(r"(\.[^\W\d]+)+$", "", path.name), path, (path,), known)
            )
        else:
            listing.strays.append(path)
    for (stem, count, suffix), files in shards.items():
        if len(files) != count:
            listing.broken.append(
                FormatError(f"{stem}: expected {count} shards, found {len(files)}.")
            )
            continue
        reader = kinds.BY_SUFFIX[".pt" if suffix == ".bin" else suffix]
        index = Path(f"{stem}{suffix}.index.json")
        others = {index.name: index} if index.is_file() else {}
        listing.found.append(FoundCheckpoint(stem.name, stem, tuple(files), reader, others))
    for index in indices:
        _add_sharded_weights(index, listing)
    taken = {path for one in listing.found for path in (*one.files, *one.others.values())}
    # TensorFlow's own list of its checkpoints says nothing that the frames do not.
    listing.strays = [one for one in listing.strays if one not in taken and not _is_tf_list(one)]
    return listing


def _is_tf_list(path: Path) -> bool:
    data = _TF_DATA.fullmatch(path.name)
    if path.name == "checkpoint":
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(21) == b"model_checkpoint_path"
    return bool(data and (path.parent / f"{data[1]}.index").exists())


def _add_sharded_weights(index: Path, listing: Listing) -> None:
    try:
        files = keras.shards_of(index)
        if missing := [one.name for one in files if not one.is_file()]:
            raise ValueError(f"its shards {text.listing(missing)} are missing")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        listing.broken.append(FormatError(f"{index}: cannot read it ({text.first_line(error)})."))
    else:
        name = index.name[: -len(keras.INDEX)]
        listing.found.append(FoundCheckpoint(name, index, (index, *files), keras.read_h5))


def _with_companions(found: list[FoundCheckpoint]) -> list[FoundCheckpoint]:
    """Join each file such as optimizer_3.pt to its checkpoint, such as model_3.pt."""
    models = defaultdict(list)
    for one in found:
        if not STATE_FILE.search(one.name) and (numbers := order.numbers_of(one.name)):
            models[one.path.parent, numbers].append(one)
    more: dict[Path, dict[str, Path]] = defaultdict(dict)
    for one in found:
        owners = models[one.path.parent, order.numbers_of(one.name)]
        if STATE_FILE.search(one.name) and len(owners) == 1 and one.files == (one.path,):
            more[owners[0].path][re.sub(r"[-_]?[0-9]+", "", one.path.name)] = one.path
    taken = {path for files in more.values() for path in files.values()}
    kept = (one for one in found if one.path not in taken)
    return [replace(one, others={**one.others, **more[one.path]}) for one in kept]


def _lone_folder(folder: Path, ignore: str) -> FoundCheckpoint | None:
    """Return the checkpoint that a source folder is, or None if it is none or holds several."""
    if one := _of_a_library(folder, ignore):
        return one
    if not any((folder / name).is_file() for name in _BESIDE_A_MODEL):
        return None
    is_trainers = (folder / TRAINER_STATE).is_file() and order.is_counted(folder.absolute().name)
    inside = [] if is_trainers else _search(sorted(folder.iterdir()), ignore, 0).found
    if any(order.is_numbered(one.name) and not STATE_FILE.search(one.name) for one in inside):
        return None
    one = _folder(folder, ignore)
    if one is None or TRAINER_STATE in one.others or order.is_counted(one.name):
        return one
    return replace(one, name=_files(list(one.files)).found[0].name)


def _folder(folder: Path, ignore: str) -> FoundCheckpoint | None:
    """Return the checkpoint in a folder such as checkpoint-500, with its other files, or None."""
    if folder.name.startswith(".") or orbax.UNFINISHED in folder.name:
        return None
    if one := _of_a_library(folder, ignore):
        return one
    listing = _files([path for path in sorted(folder.iterdir()) if path.is_file()])
    for error in listing.broken:
        raise error
    inside = [one for one in listing.found if not STATE_FILE.search(one.name)]
    if len(inside) > 1 and not all(order.is_numbered(one.name) for one in inside):
        # Of a model in two formats, the one that is read without PyTorch.
        usual = (one for one in inside if one.name in _USUAL)
        inside = sorted(usual, key=lambda one: one.files[0].suffix != ".safetensors")[:1]
    if not inside and (sharded := sorted(folder.glob(f"*model*/{distributed.METADATA}"))):
        return _of_a_library(sharded[0].parent, ignore, folder)  # as Trainer saves under FSDP
    if not inside and any(folder.glob("*/adapter_config.json")) and _is_one_checkpoint(folder):
        return _with_other_models(folder, (), ignore)
    if len(inside) != 1:
        return None
    # A folder such as "checkpoints" that holds one so far is not itself that checkpoint.
    if order.is_numbered(inside[0].name) and not order.is_numbered(folder.absolute().name):
        return None
    if inside[0].reader is arrays.read_safetensors:
        return _with_other_models(folder, inside[0].files, ignore)
    return _whole(folder, inside[0].files, inside[0].reader, ignore)


def _is_one_checkpoint(folder: Path) -> bool:
    """Return whether the adapters in the subfolders are of one moment, and not a series."""
    return not any(order.is_counted(one.name) for one in folder.iterdir() if one.is_dir())


def _with_other_models(folder: Path, main: tuple[Path, ...], ignore: str) -> FoundCheckpoint | None:
    """Return a folder's checkpoint together with the further models in that folder.

    Examples are a second adapter in a subfolder, and Accelerate's model_1.safetensors.
    """
    parts: dict[Path, arrays.Part] = {}
    for path in sorted({*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")} - {*main}):
        name = path.relative_to(folder).as_posix()
        stem = shard[1] if (shard := _SHARD.fullmatch(path.name)) else path.stem
        above = name.rpartition("/")[0]
        if not (STATE_FILE.search(name) or order.is_counted(above) or name.startswith(".")):
            parts[path] = above if above and stem in _USUAL else join(above, stem), name
    reader = partial(arrays.read_safetensors, parts=parts) if parts else arrays.read_safetensors
    return _whole(folder, (*main, *parts), reader, ignore) if main or parts else None


def _of_a_library(folder: Path, ignore: str, owner: Path | None = None) -> FoundCheckpoint | None:
    if (graph := folder / "saved_model.pb").is_file():
        variables = sorted(folder.glob("variables/variables.*"))
        found = _whole(folder, (graph, *variables), tensorflow.read_saved_model, ignore)
        return replace(found, others={**found.others, graph.name: graph})
    if (index := folder / distributed.METADATA).is_file():
        files = index, *sorted(folder.glob(f"*{distributed.SUFFIX}"))
        return _whole(owner or folder, files, distributed.read_folder, ignore)
    if any(folder.glob(f"*{distributed.SUFFIX}")):
        raise FormatError(f"{folder}: it has no {distributed.METADATA}, so it was never finished.")
    if trees := orbax.trees_in(folder):
        every = ((path, one.parent) for one in trees for path in sorted(one.parent.rglob("*")))
        arrays = [path for path, item in every if path.is_file() and orbax.holds_arrays(path, item)]
        return _whole(folder, (*trees, *arrays), orbax.read_folder, ignore)
    return None


def _whole(
    folder: Path, files: tuple[Path, ...], reader: kinds.Reader, ignore: str
) -> FoundCheckpoint:
    taken, others = set(files), {}
    for top, _, names in os.walk(folder, followlinks=True):
        for path in (Path(top, name) for name in names):
            if path not in taken and not _is_archive(path, ignore):
                others[path.relative_to(folder).as_posix()] = path
    return FoundCheckpoint(
        folder.absolute().name, folder, files, reader, dict(sorted(others.items()))
    )
