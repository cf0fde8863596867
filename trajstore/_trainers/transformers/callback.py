"""The callback for Hugging Face's `Trainer`, and the checkpoint that it resumes from."""

import inspect
import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from trajstore._base import optional, text
from trajstore._checkpoints.formats import hugging_face, torch_files
from trajstore._frameworks import loop_states
from trajstore._storage import local
from trajstore._trainers import checkpoints, torch_trainers
from trajstore._trainers.session import Session
from trajstore._trainers.transformers import fit as transformers_fit
from trajstore._trainers.transformers import resuming
from trajstore.trajectory.frames import FrameKey

if TYPE_CHECKING:
    _Base = object
else:
    _Base = optional.load("transformers", "trajstore.transformers").TrainerCallback


_LOOP = hugging_face.LOOP
_NEEDED = ("get_batch_samples", "_maybe_log_save_evaluate", "_load_rng_state", "accelerator")


class Callback(_Base):
    """Stores the initial weights, then a frame every `period` optimizer steps, and the state.

    With when="post_epoch", `period` counts epochs. The other options are the `Logger`'s;
    `keep_states=0` writes no state files. In a distributed run rank 0 writes; but if the model is
    sharded, or with `sharded`, every rank writes what it holds.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_batch",
        **options: Any,
    ) -> None:
        self._setup = torch_trainers.CallbackSetup(
            _LOOP, filename, when, options | {"period": period}
        )
        self._fit: transformers_fit.TrainerFit | None = None
        self._session: Session | None = None
        self._call: FrameType | None = None  # of `train`

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if call := _find_caller(state, "callbacks"):
            resuming.keep_from_loading(call.f_locals["self"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close(InterruptedError())
        name, model = self._setup.options.name, given["model"]
        if (call := _find_caller(state, "resume_from_checkpoint")) is None:
            text.warn(
                f"{name}: cannot find the Trainer that is running, so frames get no training "
                "state, and the run cannot be resumed from them."
            )
            start = transformers_fit.start_of(self._setup, state)
            self._session = self._setup.begin(
                lambda: model, start, None, transformers_fit.about(model, args)
            )
        else:
            trainer, folder = call.f_locals["self"], call.f_locals["resume_from_checkpoint"]
            options = self._setup.options.storage_options
            resumed = resuming.load_from_archive(trainer, folder, options)
            resumed = resumed or resuming.resumed_from(folder, trainer.model, name)
            self._fit = transformers_fit.TrainerFit(self._setup, trainer, resumed)
            self._session, self._call = self._fit.session, call
        if self._session.run is not None and not self._session.team:
            self._session.run._writing().owner = self._close_if_idle

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._setup.by_epoch:
            self._offer_without_state(state)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step:
            self._offer_without_state(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._fit:
            self._fit.epoch_has_ended = True

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._offer_without_state(state, is_last=True)
        if session := self._release():
            torch_trainers.finish(session)

    def _offer_without_state(self, state: Any, is_last: bool = False) -> None:
        if self._session and not self._fit:
            rest = {"metrics": lambda: transformers_fit.metrics_of(state), "is_last": is_last}
            self._session.offer(transformers_fit.moment_of(self._setup, state, **rest))

    def _release(self) -> Session | None:
        fit, session = self._fit, self._session
        self._fit = self._session = self._call = None
        if fit:
            fit.release()
        return session

    def _close(self, error: BaseException) -> None:
        if session := self._release():
            session.close(error)

    def _close_if_idle(self, exiting: bool) -> None:
        """Trainer tells no callback of an exception, so the next writer asks."""
        if exiting or (self._call is not None and not _is_running(self._call)):
            self._close(InterruptedError())


def _find_caller(state: Any, variable: str) -> FrameType | None:
    """Callbacks are given neither the Trainer nor its checkpoint, but their caller has both."""
    frame = inspect.currentframe()
    while frame is not None:
        if variable in frame.f_code.co_varnames:
            trainer = frame.f_locals.get("self")
            is_ours = getattr(trainer, "state", None) is state
            if is_ours and all(hasattr(trainer, name) for name in _NEEDED):
                return frame
        frame = frame.f_back
    return None


def _is_running(call: FrameType) -> bool:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame is call:
                return True
            frame = frame.f_back
    return False


def checkpoint(
    archive: str | os.PathLike[str],
    frame: FrameKey | None = None,
    *,
    group: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> str | None:
    """A folder for `resume_from_checkpoint`, which goes when this process ends.

    Without a `frame` it is of the latest that has state, or None if there is no such frame yet.
    Of a sharded frame it lacks the tensors, which the trainer's `Callback` reads from the archive.
    """
    with checkpoints.chosen(archive, frame, group, storage_options) as stored:
        if stored is None:
            return None
        optional.load("torch", "trajstore.transformers")
        lacks_tensors = stored.reader.is_sharded
        found = loop_states.of_loop(
            stored, _LOOP, resuming.without_tensors if lacks_tensors else None
        )
        if found is None and not hugging_face.is_resumable(stored):
            raise checkpoints.cannot_resume(stored, _LOOP)
        folder = checkpoints.temporary_folder()
        with local.os_errors(folder, "write a checkpoint"):
            if found is None:
                hugging_face.write_imported(stored, folder)
                return folder
            checkpoints.note_origin(folder, archive, group, storage_options, stored)
            if lacks_tensors:
                found[0]["optimizer"] = None
            else:
                # Not safetensors, which holds neither ties nor extra state.
                torch_files.write(found[0]["model"], f"{folder}/{hugging_face.PICKLED}")
            hugging_face.write_state(folder, *found)
    return folder
