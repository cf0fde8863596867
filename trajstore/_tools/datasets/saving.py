"""Saving a dataset with a frame for each element, labelled with the element's number."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trajstore._base import text
from trajstore._base.types import Snapshot
from trajstore._formats import opening
from trajstore._frameworks.tensorflow.elements import Elements, tf
from trajstore._history.requests import About, Storing
from trajstore._storage import local
from trajstore._storage.location import Location
from trajstore._tools.datasets.folder import (
    Manifest,
    Shards,
    move_into_place,
    read_manifest,
    refuse_other_files,
    shard_numbers,
)
from trajstore.errors import (
    DamageError,
    ExistingFileError,
    TrajstoreError,
    UsageError,
    UsageTypeError,
)

_COMPRESSIONS = ("GZIP", "SNAPPY", "ZSTD", "AUTO")
_NEXT = ".next"
_PROGRESS_KEY = "progress/.ATTRIBUTES/py_state"


def save_dataset(
    dataset: Any,
    path: str | os.PathLike[str],
    compression: str | None = None,
    shard_func: Callable[..., Any] | None = None,
    checkpoint_args: Mapping[str, Any] | None = None,
    *,
    force: bool = False,
) -> None:
    """Store a `tf.data.Dataset` in a folder, with the arguments of `Dataset.save`.

    Args:
        dataset: The dataset, which must be finite.
        path: The local folder to write.
        compression: None, or "GZIP", "SNAPPY", "ZSTD" or "AUTO", which all select trajstore's own
            compression.
        shard_func: A function from an element to the integer that names its shard. By default there
            is one shard.
        checkpoint_args: The arguments of a `tf.train.CheckpointManager`, without `checkpoint`. With
            them, calling again after a kill goes on from the last checkpoint.
        force: Whether to replace a dataset that is already there.

    Example:
        trajstore.save_dataset(tf.data.Dataset.from_tensor_slices((x, y)), "samples", "AUTO")
    """
    location = Location.of(path)
    location.refuse_writing()
    folder = location.name
    if not isinstance(dataset, tf.data.Dataset):
        raise UsageTypeError(f"{folder}: expected a tf.data.Dataset, found {text.brief(dataset)}.")
    if (named := str(compression or "NONE").upper()) not in ("NONE", *_COMPRESSIONS):
        raise UsageError(
            f"{folder}: `compression` must be None or one of {text.listing(_COMPRESSIONS)}, "
            f"found {compression!r}."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError(f"{folder}: the dataset never ends. Save a `take` of it.")
    elements, folder = Elements(folder, dataset.element_spec), location.address
    iterator = iter(_sharded(folder, dataset, elements, shard_func))
    with local.os_errors(folder, "write it"), contextlib.ExitStack() as stack:
        os.makedirs(folder, exist_ok=True)
        stack.callback(local.lock_directory(folder, folder).close)
        manifest, found = Manifest(os.urandom(8).hex(), elements.text), read_manifest(folder)
        is_taken = found.count is not None if found else bool(shard_numbers(folder))
        # The old dataset stays until the new one is whole, which may be made from it.
        work = os.path.join(folder, _NEXT) if is_taken else folder
        for one in filter(os.path.isdir, {folder, work}):
            refuse_other_files(one)
        progress = _Progress(Shards(Location.of(work), manifest, write=True))
        stack.callback(progress.shards.close)
        saver = _Saver(folder, iterator, progress, checkpoint_args) if checkpoint_args else None
        if is_taken and not force:
            _refuse_unless_done(folder, found, manifest, saver, int(dataset.cardinality()))
            return
        if _begin(work, progress, saver, force):
            for shard, tensors in iterator:
                progress.append(int(shard), elements.snapshot(tensors), compress=named != "NONE")
                if saver:
                    saver.count_one()
            progress.shards.close()
            manifest.count, manifest.shards = progress.count, shard_numbers(work)
            manifest.write(work)
        if is_taken:
            move_into_place(work, folder)


def _sharded(folder: str, dataset: Any, elements: Elements, shard_func: Any) -> Any:
    def split(*element: Any) -> tuple[Any, Any]:
        shard = tf.convert_to_tensor(shard_func(*element) if shard_func else 0)
        if not shard.dtype.is_integer or shard.shape.rank:
            raise UsageTypeError(
                f"{folder}: `shard_func` must give one integer, found {shard.dtype.name} of "
                f"shape {shard.shape}."
            )
        return shard, elements.flatten(element)

    shard_func = shard_func and tf.function(shard_func)
    return dataset.map(tf.autograph.experimental.do_not_convert(split))


class _Progress(tf.train.experimental.PythonState):
    """How much has been written to the shards. It is checkpointed with the iterator."""

    def __init__(self, shards: Shards) -> None:
        self.shards, self.count = shards, 0
        self._sizes: dict[str, int] = {}

    def append(self, shard: int, snapshot: Snapshot, *, compress: bool) -> None:
        _, about = self.shards[shard], About(str(self.count))
        self.shards.writers[shard].append(lambda: snapshot, about, Storing(compress=compress))
        self.count += 1

    def serialize(self) -> str:
        for writer in self.shards.writers.values():
            writer.flush()
        sizes = {
            number: os.path.getsize(self.shards.path(number))
            for number in shard_numbers(self.shards.folder)
        }
        return json.dumps([self.shards.manifest.id, self.count, sizes])

    def deserialize(self, string_value: str) -> None:
        self.shards.manifest.id, self.count, self._sizes = json.loads(string_value)

    def roll_back(self) -> None:
        """Drop what was written after the checkpoint, as a random dataset may not repeat it."""
        sizes = {int(number): size for number, size in self._sizes.items()}
        for number in {*sizes, *shard_numbers(self.shards.folder)}:
            path = self.shards.path(number)
            if number not in sizes:
                os.unlink(path)
            elif not os.path.exists(path) or os.path.getsize(path) < sizes[number]:
                raise DamageError(f"{path}: it has lost elements since the checkpoint. Start over.")
            else:
                opening.cut_back(path, sizes[number])


class _Saver:
    def __init__(
        self, folder: str, iterator: Any, progress: _Progress, arguments: Mapping[str, Any]
    ) -> None:
        self._folder, self._counter = folder, arguments.get("step_counter")
        saved = {"iterator": iterator, "progress": progress}
        saved |= {} if self._counter is None else {"step_counter": self._counter}
        given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in arguments.items()}
        with self._explaining("`checkpoint_args` are CheckpointManager's, without `checkpoint`"):
            self._manager = tf.train.CheckpointManager(
                tf.train.Checkpoint(**saved), **{"max_to_keep": 1} | given
            )

    def latest(self) -> str | None:
        """Return the id of the dataset that the last checkpoint belongs to, or None."""
        if not (path := self._manager.latest_checkpoint):
            return None
        with self._explaining(f"{path} is no checkpoint of `save_dataset`"):
            return str(json.loads(tf.train.load_variable(path, _PROGRESS_KEY))[0])

    def restore(self) -> None:
        with self._explaining("the checkpoint is of another input pipeline"):
            self._manager.restore_or_initialize()

    def count_one(self) -> None:
        if self._counter is not None:
            self._counter.assign_add(1)
        with self._explaining("this dataset's iterator cannot be saved: drop `checkpoint_args`"):
            self._manager.save(check_interval=True)

    @contextlib.contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        try:
            yield
        except TrajstoreError:
            raise
        except (TypeError, ValueError, tf.errors.OpError) as error:
            raise UsageError(f"{self._folder}: {problem} ({text.first_line(error)}).") from None


def _refuse_unless_done(
    folder: str, found: Manifest | None, ours: Manifest, saver: _Saver | None, count: int
) -> None:
    """Refuse to replace a dataset, unless an earlier call with these checkpoints wrote it.

    A script that is run again may have been killed after it saved the dataset.
    """
    alike = (
        found and found.element_spec == ours.element_spec and (count < 0 or count == found.count)
    )
    if not (found and alike and saver and saver.latest() == found.id):
        raise ExistingFileError(
            f"{folder}: it holds a dataset. Choose another, or pass force=True."
        )
    text.warn(
        f"{folder}: an earlier call with these checkpoints has finished, so nothing is written."
    )


def _begin(folder: str, progress: _Progress, saver: _Saver | None, force: bool) -> bool:
    """Start or resume saving. Return False if an earlier call has written everything."""
    found, ours, resumed = read_manifest(folder), progress.shards.manifest, saver and saver.latest()
    if saver and found and (found.id, found.element_spec) == (resumed, ours.element_spec):
        if found.count is not None:
            return False
        saver.restore()
    elif resumed and not force:
        raise UsageError(
            f"{folder}: the checkpoint is of another dataset. Give each its own `directory`, "
            "or pass force=True to start over."
        )
    else:
        ours.write(folder)
    progress.roll_back()
    return True
