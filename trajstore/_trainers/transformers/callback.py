"""The callback for Hugging Face's `Trainer`, and the checkpoint that it resumes from."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from trajstore._base import optional, stack
from trajstore._base.on_disk import OnDisk
from trajstore._checkpoints.formats import hugging_face, torch_files
from trajstore._frameworks import loop_states
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.trees import Builder
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location
from trajstore._trainers import (
    checkpoints,
    internals,
    omitted_weights,
    temporary_checkpoints,
    torch_trainers,
)
from trajstore._trainers.moments import MomentLoop
from trajstore._trainers.options import CallbackKeywords, Options, takes
from trajstore._trainers.setups.resume_check import Ending, SetupCheck
from trajstore._trainers.transformers import fit as transformers_fit
from trajstore._trainers.transformers import internals as trainer_internals
from trajstore._trainers.transformers import resuming, start
from trajstore._trainers.transformers.internals import CHECKPOINT_VARIABLE, LOADERS
from trajstore.trajectory.frames import FrameKey

if TYPE_CHECKING:
    from typing_extensions import Unpack

    _Base = object
else:
    _Base = optional.load("transformers", "trajstore.transformers").TrainerCallback


_LOOP = hugging_face.LOOP


@takes(CallbackKeywords)
class Callback(_Base):
    """Logs a Hugging Face Trainer: the initial weights, frames as it trains, and the latest state.

    In a distributed run rank 0 writes. If the model is sharded, every rank writes what it holds.

    Args:
        when: "post_batch" counts optimizer steps, and "post_epoch" counts epochs.
        resume: Makes it an error to start without `checkpoint(...)` when the archive has a
            state. It is that checkpoint which makes the trainer resume.

    Example:
        callback = trajstore.transformers.Callback("run.tar", 100)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback])
        trainer.train(trajstore.transformers.checkpoint("run.tar"))
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        period: int = 1,
        when: str = "post_batch",
        **options: "Unpack[CallbackKeywords]",
    ) -> None:
        checked = Options.given(filename, options, CallbackKeywords, period=period)
        self._setup = torch_trainers.CallbackSetup(_LOOP, checked, when)
        self._fit: transformers_fit.TrainerFit | None = None
        self._loop: MomentLoop | None = None
        self._call: FrameType | None = None  # of `train`
        self._check: SetupCheck | None = None  # from the loading of a checkpoint until training
        self._checked: Any = None  # that checkpoint's folder
        self._steps_begun = 0

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if call := trainer_internals.find_call(state, "callbacks"):
            # Trainer loads a checkpoint before it tells any callback that training begins.
            trainer = call.f_locals["self"]
            for name in LOADERS:
                if hasattr(trainer, name):  # or the check at the start of training reports it
                    earlier = vars(trainer).get(name) or partial(resuming.load, trainer, name)
                    setattr(trainer, name, partial(self._load, trainer, earlier))

    def _load(
        self, trainer: Any, load: Callable[..., None], folder: Any, *rest: Any, **named: Any
    ) -> None:
        """Refuse a checkpoint of another run before it changes anything, or else load it."""
        if folder is not None:
            temporary_checkpoints.refuse_if_used(self._setup.options.name, folder)
            check, self._check = self._check, None
            if check is None or self._checked != folder:
                check = start.describe(self._setup, trainer, folder)
            else:
                start.add_optimizer(check, trainer)
                check.refuse_other_run()
            self._check, self._checked = check, folder
        load(folder, *rest, **named)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close(InterruptedError())
        check, self._check, self._steps_begun = self._check, None, 0
        name, model = self._setup.options.name, given["model"]
        call = self._call = trainer_internals.find_call(state, CHECKPOINT_VARIABLE)
        if problem := trainer_internals.problem(call):
            if state.global_step and (call is None or checkpoints.origin_in(_folder_of(call))):
                raise internals.cannot_resume(name, problem)
            internals.warn_of_no_resuming(name, problem)
            moment, about = transformers_fit.start_of(self._setup, state), start.about(model, args)
            self._loop = self._setup.begin_without_state(lambda: model, moment, about)
        else:
            assert call is not None
            trainer, folder = call.f_locals["self"], _folder_of(call)
            if check is None or self._checked != folder:
                check = start.describe(self._setup, trainer, folder)
            options = self._setup.options.storage_options
            resumed = resuming.load_from_archive(trainer, folder, options)
            if resumed is None and (resumed := resuming.notes_in(folder)):
                origin = checkpoints.origin_in(folder)
                omitted_weights.put_right(name, trainer.model, resumed.omitted, origin, options)
                resuming.load_what_was_passed_over(folder, trainer.model, name)
            self._fit = transformers_fit.TrainerFit(self._setup, trainer, resumed, check)
            self._loop = self._fit.loop
        if (run := self._loop.session.run) is not None and not run.rank_writer:
            run.writer.owner = self._close_if_idle

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # Trainer has read the last of it, the random states, just before its first step.
        if self._steps_begun == 1:  # and by now so has every other rank
            temporary_checkpoints.remove(self._checked)
        self._steps_begun += 1
        if not self._setup.by_epoch:
            self._offer_without_state(state)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._loop and not self._steps_begun:  # eval_on_start
            self._loop.note(transformers_fit.moment_of(self._setup, state))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step:
            self._offer_without_state(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._fit:
            self._fit.epoch_has_ended = True

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        temporary_checkpoints.remove(self._checked)
        self._offer_without_state(state, is_last=True)
        fit = self._fit
        if loop := self._release():
            torch_trainers.finish(loop)
        if fit:
            fit.check.end(Ending.LEFT, TorchModule(given["model"]).plain)

    def _offer_without_state(self, state: Any, is_last: bool = False) -> None:
        if self._loop and not self._fit:
            rest = {"metrics": lambda: transformers_fit.metrics_of(state), "is_last": is_last}
            self._loop.offer(transformers_fit.moment_of(self._setup, state, **rest))

    def _release(self) -> MomentLoop | None:
        fit, loop = self._fit, self._loop
        self._fit = self._loop = self._call = None
        if fit:
            fit.release()
        return loop

    def _close(self, error: BaseException) -> None:
        if loop := self._release():
            loop.close(error)

    def _close_if_idle(self, exiting: bool) -> None:
        """Close if `train` has ended. It tells no callback of an exception, so a writer asks."""
        if exiting or (self._call is not None and self._call not in stack.calls_of_all_threads()):
            self._close(InterruptedError())


def _folder_of(call: FrameType) -> Any:
    return call.f_locals[CHECKPOINT_VARIABLE]


def checkpoint(
    archive: str | os.PathLike[str],
    frame: FrameKey | None = None,
    *,
    group: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> str | None:
    """Make a folder for `resume_from_checkpoint`, which is removed once the trainer has read it.

    Of a sharded frame it lacks the tensors, which the trainer's `Callback` reads from the archive.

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
        trainer.train(trajstore.transformers.checkpoint("run.tar"))
    """
    location = Location.of(archive, storage_options)
    with checkpoints.chosen(location, frame, group) as stored:
        if stored is None:
            return None
        optional.load("torch", "trajstore.transformers")
        is_logged = loop_states.loop_of(stored) == _LOOP
        if not is_logged and not hugging_face.is_resumable(stored):
            raise checkpoints.cannot_resume(stored, _LOOP)
        write = _write_logged if is_logged else hugging_face.write_imported
        folder = temporary_checkpoints.made_once(_LOOP, stored, partial(write, stored))
        if is_logged:
            checkpoints.note_origin(folder, location, group, stored, is_chosen=frame is not None)
    return folder


def _write_logged(frame: StoredFrame, folder: str) -> None:
    frozen: dict[str, int] = {}

    def prepare(stored: Builder) -> None:
        if frame.reader.is_sharded:
            resuming.without_tensors(stored)
        frozen.update(omitted_weights.of_peft_model(stored))

    found = loop_states.of_loop(frame, _LOOP, prepare)
    assert found is not None
    state, resumed = found
    if frame.reader.is_sharded:
        state["optimizer"] = None
    else:
        weights = copy.copy(state["model"])
        for name in [name for name, one in weights.items() if isinstance(one, OnDisk)]:
            del weights[name]
        # Not safetensors, which holds neither ties nor extra state.
        torch_files.write(weights, f"{folder}/{hugging_face.PICKLED}")
    hugging_face.write_state(folder, state, replace(resumed, omitted=resumed.omitted | frozen))
