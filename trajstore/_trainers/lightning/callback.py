"""The callback for Lightning, and the checkpoint that it resumes from."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from trajstore._base import optional
from trajstore._checkpoints.formats import lightning, safe_pickles, torch_files
from trajstore._frameworks import loop_states
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.torch.distributed import zero
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore._trainers import (
    checkpoints,
    deepspeed_runs,
    internals,
    omitted_weights,
    temporary_checkpoints,
    torch_trainers,
)
from trajstore._trainers.lightning import fit as lightning_fit
from trajstore._trainers.lightning import internals as lightning_internals
from trajstore._trainers.lightning import sharded
from trajstore._trainers.lightning.frames_only import FramesOnly
from trajstore._trainers.lightning.internals import BEFORE_RESTORING
from trajstore._trainers.lightning.start import FitStart
from trajstore._trainers.options import CallbackKeywords, Options, takes
from trajstore.trajectory.frames import FrameKey

if TYPE_CHECKING:
    from typing_extensions import Unpack

    _Base = object
else:  # either package's trainer takes the other's callbacks
    _package = "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning.pytorch"
    _Base = optional.load(_package, "trajstore.lightning").Callback


_LOOP, _KEY = lightning.LOOP, lightning.OUR_KEY
_FILE = "trajstore.ckpt"


@takes(CallbackKeywords)
class Callback(_Base):
    """Logs a Lightning fit: the initial weights, frames as it trains, and the latest state.

    In a distributed run rank 0 writes. If the model is sharded, every rank writes what it holds.

    Args:
        when: "post_epoch" counts epochs, and "post_batch" counts optimizer steps.
        resume: Makes it an error to start without `checkpoint(...)` when the archive has a
            state. It is that checkpoint which makes the trainer resume.

    Example:
        trainer = lightning.Trainer(callbacks=[trajstore.lightning.Callback("run.tar")])
        trainer.fit(model, loader, ckpt_path=trajstore.lightning.checkpoint("run.tar"))
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_epoch",
        **options: "Unpack[CallbackKeywords]",
    ) -> None:
        checked = Options.given(filename, options, CallbackKeywords, period=period)
        self._setup = torch_trainers.CallbackSetup(_LOOP, checked, when)
        self._resumed: Resumed | None = None
        self._step, self._loading = 0, torch_trainers.Wrappers()
        self._fit: lightning_fit.LightningFit | None = None
        self._start: FitStart | None = None
        self._problem: str | None = None  # why this Lightning's state cannot be stored
        self._frames_only: FramesOnly | None = None
        self._folder: str | None = None  # of the checkpoint that was loaded

    @property
    def state_key(self) -> str:
        options = self._setup.options
        return f"trajstore.lightning.Callback({options.name!r}, group={options.group!r})"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._resumed = self._start = None
        self._loading.remove()
        self._loading.add(trainer.strategy, "load_checkpoint", partial(self._load, trainer))
        connector = getattr(trainer, "_checkpoint_connector", None)
        if stage == "fit" and hasattr(connector, BEFORE_RESTORING):
            self._loading.add(connector, BEFORE_RESTORING, partial(self._before_restoring, trainer))

    def _before_restoring(self, trainer: Any, restore: Callable[..., Any], *arguments: Any) -> None:
        self._start = self._start or FitStart(self._setup, trainer)
        restore(*arguments)

    def _load(
        self, trainer: Any, load: Callable[..., Any], path: Any, *rest: Any, **named: Any
    ) -> Any:
        title, folder = self._setup.options.name, os.path.dirname(path)
        temporary_checkpoints.refuse_if_used(title, folder)
        if zero.is_engine(trainer.strategy.model) and checkpoints.origin_in(folder):
            deepspeed_runs.without_state(title, self._setup.options, resumes=True)
        self._folder = folder
        start = None if self._resumed else self._start  # a later load is of the same checkpoint
        was_read = start.checkpoint_was_read if start else None
        read = partial(load, path, *rest, **named)
        with contextlib.ExitStack() as stack:
            reader = trainer.strategy.checkpoint_io
            if checkpoints.origin_in(folder) and type(reader).__name__ == "TorchCheckpointIO":
                # Its default is a function, with which PyTorch loads none of torchao's tensors.
                stack.callback((wrappers := torch_trainers.Wrappers()).remove)
                wrappers.add(reader, "load_checkpoint", _load_on_the_cpu)
            found = sharded.load_checkpoint(trainer, self._setup.options, path, read, was_read)
        if omitted := found.get(_KEY, {}).get("omitted"):
            omitted_weights.put_right(title, trainer.lightning_module, omitted, None, None)
            found["state_dict"].update(
                omitted_weights.entries_of(trainer.lightning_module, omitted)
            )
        if _KEY in found and "bitsandbytes" in sys.modules and "state_dict" in found:
            module, weights = trainer.lightning_module, found["state_dict"]
            fixed = omitted_weights.compare_fixed(title, module, weights)
            for name in fixed - dict(module.named_parameters()).keys():  # scales, which none loads
                weights.pop(name, None)
        return found

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint:
            self._resumed, self._step = Resumed(**checkpoint[_KEY]), checkpoint["global_step"]
            if self._fit:
                self._fit.resumes(self._resumed, self._step)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run:
            return
        self._problem = lightning_internals.problem(trainer)
        if self._problem is None:
            # A strategy that shards restores only after this hook.
            self._start = self._start or FitStart(self._setup, trainer)
            self._start.optimizers_were_made()
            self._fit = lightning_fit.LightningFit(self._setup, trainer, self, self._start)
            if self._resumed:
                self._fit.resumes(self._resumed, self._step)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not (self._fit and self._fit.may_load_again):
            self._remove_checkpoint()  # the ranks have met since all of them read it
        if self._problem is None:
            return
        if self._resumed:
            raise internals.cannot_resume(self._setup.options.name, self._problem)
        internals.warn_of_no_resuming(self._setup.options.name, self._problem)
        self._frames_only = FramesOnly(self._setup, trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.batch_begins()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._remove_checkpoint()
        if self._frames_only:
            self._frames_only.batch_ended()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._frames_only:
            self._frames_only.epoch_ended()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        frames_only, self._frames_only = self._frames_only, None
        if frames_only:
            frames_only.end()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._remove_checkpoint()  # if nothing was left to train

    def _remove_checkpoint(self) -> None:
        folder, self._folder = self._folder, None
        temporary_checkpoints.remove(folder)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.evaluated()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
        frames_only, self._frames_only = self._frames_only, None
        if frames_only:
            frames_only.loop.close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        fit, self._fit, self._resumed, self._problem = self._fit, None, None, None
        self._start = self._folder = None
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
    """Make a .ckpt file for Lightning's `ckpt_path`, which is removed once a fit has read it.

    Of a sharded frame the file is empty: the trainer's `Callback` reads from the archive instead.

    Args:
        archive: The archive's path or URL.
        frame: The label, position or `Frame` to go on from. By default it is the latest frame that
            has training state.
        group: The run's group, if it has one.
        storage_options: Options for fsspec, such as credentials, if `archive` is a URL.

    Returns:
        The path, or None if nothing has been trained yet, so that one script both starts and
        resumes a run.

    Example:
        trainer.fit(model, loader, ckpt_path=trajstore.lightning.checkpoint("run.tar"))
    """
    location = Location.of(archive, storage_options)
    with checkpoints.chosen(location, frame, group) as stored:
        if stored is None:
            return None
        is_logged = loop_states.loop_of(stored) == _LOOP
        folder = temporary_checkpoints.made_once(_LOOP, stored, partial(_write, stored, is_logged))
        if is_logged:
            checkpoints.note_origin(folder, location, group, stored, is_chosen=frame is not None)
    torch, path = optional.load("torch", "trajstore.lightning"), os.path.join(folder, _FILE)
    # Lightning loads with weights_only=True. An archive gives only plain data, so these are safe.
    unknown = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    torch.serialization.add_safe_globals(safe_pickles.plain_classes() if unknown else [])
    return path


def _write(frame: StoredFrame, is_logged: bool, folder: str) -> None:
    lacks_tensors = is_logged and frame.reader.is_sharded
    if (content := {} if lacks_tensors else lightning.of_lightning(frame)) is None:
        raise checkpoints.cannot_resume(frame, _LOOP)
    torch_files.write(content, os.path.join(folder, _FILE))


def _load_on_the_cpu(load: Callable[..., Any], path: Any, **named: Any) -> Any:
    return load(path, **named | {"map_location": "cpu"})
