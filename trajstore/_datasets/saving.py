"""Any dataset as frames: one an element, labelled with its number."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trajstore._base import text
from trajstore._base.records import Snapshot
from trajstore._containers import file, urls
from trajstore._datasets.elements import Elements, tf
from trajstore._datasets.folder import Manifest, Shards, read_manifest
from trajstore._history import checks
from trajstore._layouts import opening
from trajstore.errors import (
    DamageError,
    ExistingFileError,
    TrajstoreError,
    UsageError,
    UsageTypeError,
)

_COMPRESSIONS = ("GZIP", "SNAPPY", "ZSTD", "AUTO")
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
    """Store a `tf.data.Dataset` in the folder `path`. The arguments are `Dataset.save`'s.

    Any `compression` means trajstore's own. With `checkpoint_args`, a call that was killed goes on
    from its last checkpoint. `force` replaces a dataset that is there.
    """
    folder = checks.file_name(path)
    urls.refuse_writing(folder)
    if not isinstance(dataset, tf.data.Dataset):
        raise UsageTypeError(f"{folder}: expected a tf.data.Dataset, found {dataset!r:.80}.")
    if (named := str(compression or "NONE").upper()) not in ("NONE", *_COMPRESSIONS):
        raise UsageError(
            f"{folder}: `compression` must be None or one of {text.listing(_COMPRESSIONS)}, "
            f"found {compression!r}."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError(f"{folder}: the dataset never ends. Save a `take` of it.")
    elements, folder = Elements(folder, dataset.element_spec), opening.locate(folder)
    iterator = iter(_sharded(folder, dataset, elements, shard_func))
    with file.os_errors(folder, "write it"), contextlib.ExitStack() as stack:
        manifest = Manifest(os.urandom(8).hex(), elements.text)
        progress = _Progress(Shards(folder, "a", manifest))
        saver = _Saver(folder, iterator, progress, checkpoint_args) if checkpoint_args else None
        os.makedirs(folder, exist_ok=True)
        stack.callback(file.lock_directory(folder, folder).close)
        stack.callback(progress.shards.close)
        if not _begin(folder, progress, saver, force):
            return
        for shard, tensors in iterator:
            progress.append(int(shard), elements.snapshot(tensors), compress=named != "NONE")
            if saver:
                saver.count_one()
        progress.shards.close()
        manifest.count, manifest.shards = progress.count, progress.shards.on_disk()
        manifest.write(folder)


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
    """What the shards hold. It is saved in one checkpoint with the iterator."""

    def __init__(self, shards: Shards) -> None:
        self.shards, self.count = shards, 0
        self._sizes: dict[str, int] = {}

    def append(self, shard: int, snapshot: Snapshot, *, compress: bool) -> None:
        self.shards[shard]._writing().append(lambda: snapshot, str(self.count), compress=compress)
        self.count += 1

    def serialize(self) -> str:
        for run in self.shards.open.values():
            run.flush()
        sizes = {
            number: os.path.getsize(self.shards.path(number)) for number in self.shards.on_disk()
        }
        return json.dumps([self.shards.manifest.id, self.count, sizes])

    def deserialize(self, string_value: str) -> None:
        self.shards.manifest.id, self.count, self._sizes = json.loads(string_value)

    def roll_back(self) -> None:
        """What came after the checkpoint may not come again: the dataset could be random."""
        sizes = {int(number): size for number, size in self._sizes.items()}
        for number in {*sizes, *self.shards.on_disk()}:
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
        """The id of the dataset that the last checkpoint is of."""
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


def _begin(folder: str, progress: _Progress, saver: _Saver | None, force: bool) -> bool:
    """False if an earlier call has finished the work."""
    found, ours = read_manifest(folder), progress.shards.manifest
    if saver and not force and (resumed := saver.latest()):
        if not found or (found.id, found.element_spec) != (resumed, ours.element_spec):
            raise UsageError(
                f"{folder}: the checkpoint is of another dataset. Give each its own `directory`, "
                "or pass force=True to start over."
            )
        if found.count is not None:
            return False
        saver.restore()
    elif not force and (found.count is not None if found else progress.shards.on_disk()):
        raise ExistingFileError(
            f"{folder}: it holds a dataset. Choose another, or pass force=True."
        )
    else:
        ours.write(folder)
    progress.roll_back()
    return True
