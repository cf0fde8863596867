"""The callback for Lightning, and the checkpoint that it resumes from."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from trajstore._base import optional
from trajstore._checkpoints.formats import lightning, safe_pickles, torch_files
from trajstore._frameworks import loop_states
from trajstore._frameworks.loop_states import Resumed
from trajstore._storage import local
from trajstore._trainers import checkpoints, torch_trainers
from trajstore._trainers.lightning import fit as lightning_fit
from trajstore._trainers.lightning import sharded
from trajstore.errors import MissingPackageError
from trajstore.trajectory.frames import FrameKey

if TYPE_CHECKING:
    _Base = object
else:  # either package's trainer takes the other's callbacks
    _package = "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning.pytorch"
    _Base = optional.load(_package, "trajstore.lightning").Callback


_LOOP, _KEY = lightning.LOOP, lightning.OUR_KEY


class Callback(_Base):
    """Stores the initial weights, then a frame every `period` epochs, with the latest state.

    With when="post_batch", `period` counts optimizer steps. The other options are the `Logger`'s;
    `keep_states=0` writes no state files. In a distributed run rank 0 writes; but if the model is
    sharded, or with `sharded`, every rank writes what it holds.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        **options: Any,
    ) -> None:
        self._setup = torch_trainers.CallbackSetup(
            _LOOP, filename, when, options | {"period": period}
        )
        self._resumed: Resumed | None = None
        self._step, self._loading = 0, torch_trainers.Wrappers()
        self._fit: lightning_fit.LightningFit | None = None

    @property
    def state_key(self) -> str:
        options = self._setup.options
        return f"trajstore.lightning.Callback({options.name!r}, group={options.group!r})"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._resumed = None
        self._loading.remove()
        load = partial(sharded.load_checkpoint, trainer, self._setup.options)
        self._loading.add(trainer.strategy, "load_checkpoint", load)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint:
            self._resumed, self._step = Resumed(**checkpoint[_KEY]), checkpoint["global_step"]
            if self._fit:
                self._fit.resumes(self._resumed, self._step)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not hasattr(trainer.fit_loop, "is_resuming"):
            raise MissingPackageError(
                "trajstore.lightning needs a newer Lightning. Run: pip install --upgrade lightning"
            )
        if not trainer.fast_dev_run:
            self._fit = lightning_fit.LightningFit(
                self._setup, trainer, self, self._resumed, self._step
            )

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.evaluated()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        fit, self._fit, self._resumed = self._fit, None, None
        self._loading.remove()
        if fit:
            fit.release()


def checkpoint(
    archive: str | os.PathLike[str],
    frame: FrameKey | None = None,
    *,
    group: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> str | None:
    """A .ckpt file for `ckpt_path`, which goes when this process ends.

    Without a `frame` it is of the latest that has state, or None if there is no such frame yet.
    Of a sharded frame the file is empty: the trainer's `Callback` reads from the archive instead.
    """
    with checkpoints.chosen(archive, frame, group, storage_options) as stored:
        if stored is None:
            return None
        is_logged = loop_states.loop_of(stored) == _LOOP
        lacks_tensors = is_logged and stored.reader.is_sharded
        if (content := {} if lacks_tensors else lightning.of_lightning(stored)) is None:
            raise checkpoints.cannot_resume(stored, _LOOP)
        folder = checkpoints.temporary_folder()
        if is_logged:
            checkpoints.note_origin(folder, archive, group, storage_options, stored)
    torch, path = sys.modules["torch"], os.path.join(folder, "trajstore.ckpt")
    with local.os_errors(path, "write a checkpoint"):
        torch_files.write(content, path)
    # Lightning loads with weights_only=True. An archive gives only plain data, so these are safe.
    unknown = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    torch.serialization.add_safe_globals(safe_pickles.plain_classes() if unknown else [])
    return path
