"""One `train` of Hugging Face's Trainer: where its frames are taken, and how it resumes."""

import dataclasses
import functools
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trajstore._base import text
from trajstore._checkpoints.formats import trainer_logs
from trajstore._frameworks.logs import numbers
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.torch import tensors
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.training_flags import TrainingFlags
from trajstore._trainers import sharded_state, torch_trainers
from trajstore._trainers.moments import Moment
from trajstore._trainers.setups.resume_check import SetupCheck
from trajstore._trainers.torch_trainers import CallbackSetup, Randomness, Wrappers
from trajstore._trainers.transformers import start

Method = Callable[..., Any]


def metrics_of(state: Any) -> dict[str, float]:
    return trainer_logs.metrics_at(state.log_history, state.global_step)


def moment_of(setup: CallbackSetup, state: Any, /, **rest: Any) -> Moment:
    epochs = math.ceil(round(state.epoch or 0, 9))
    progress = epochs if setup.by_epoch else state.global_step
    epoch, logged = epochs - 1 if epochs else None, functools.partial(metrics_of, state)
    return Moment(progress, epoch, state.global_step, logged=logged, **rest)


def start_of(setup: CallbackSetup, state: Any) -> Moment:
    """Return the moment at which training starts. An epoch that was cut short is still to do."""
    moment = moment_of(setup, state)
    done = math.floor(round(state.epoch or 0, 9))
    return dataclasses.replace(moment, progress=done) if setup.by_epoch else moment


class TrainerFit:
    def __init__(
        self, setup: CallbackSetup, trainer: Any, resumed: Resumed | None, check: SetupCheck
    ) -> None:
        self._setup, self._trainer, handler = setup, trainer, trainer.callback_handler
        self.check = check
        self._is_sharded = sharded_state.is_sharded(setup.options.name, trainer.model)
        self._begin(resumed)
        self._flags = TrainingFlags({"": TorchModule(trainer.model).plain})
        self._random = Randomness(lambda: [handler.train_dataloader])
        ranks, title = self.loop.ranks, self.loop.title
        self._own = resumed.of_rank(title, ranks.rank, ranks.size) if resumed else None
        self._alike = self._own or (resumed and resumed.of_any_rank())
        self._evaluations = torch_trainers.Evaluations(
            title, 'Make `eval_steps` a multiple of `period`, or use when="post_epoch" for epochs.'
        )
        self._is_over = self._is_cut = self.epoch_has_ended = False
        self._loss: Any = None  # the sum since Trainer last logged it
        self._earlier_loss: Any = None
        self._batches = 0  # taken in this epoch
        # The random states before this epoch's first batch was taken, and before its latest.
        self._draws: dict[str, Any] = {}
        self._replacement: Iterator[Any] | None = None
        self._resumed_at: Sequence[float] | None = None  # the stored epoch and step, until checked
        self._wrappers = Wrappers()
        self._wrappers.add(handler, "on_epoch_begin", self._epoch_begins)
        self._wrappers.add(trainer, "get_batch_samples", self._take_batches)
        self._wrappers.add(trainer, "_maybe_log_save_evaluate", self._step_ends)
        if self._own:
            self._wrappers.add(trainer, "_load_rng_state", lambda *_: None)

    def _begin(self, resumed: Resumed | None) -> None:
        trainer, state, check = self._trainer, self._trainer.state, self.check
        stored = (resumed and resumed.of_any_rank()) or {}
        self._restore_callbacks(stored.get("callbacks", {}))
        self._load_parameters_outside(stored.get("outside", []))
        is_stopped = any(map(_has_stopped, trainer.callback_handler.callbacks))
        is_over = bool(resumed) and (state.global_step >= state.max_steps or is_stopped)
        check.refuse_other_run(is_over=is_over)
        check.begin()
        self.loop = self._setup.open(
            lambda: trainer.model, resumed, state.global_step, trainer.model_wrapped
        )
        with torch_trainers.closing_on_error(self.loop):
            self.loop.require_storable([trainer.optimizer], [trainer.lr_scheduler])
            check.announce(is_over=is_over)
            self.loop.files, about = self._tokenizer, start.about(trainer.model, trainer.args)
            self.loop.begin(start_of(self._setup, state), resumed, about, check.setup)

    def release(self) -> None:
        self._wrappers.remove()

    # Storing

    def _tokenizer(self) -> dict[str, bytes]:
        """Return the tokenizer's or processor's files, which Trainer puts in each checkpoint."""
        trainer = self._trainer
        own = trainer.processing_class
        if (
            own := getattr(trainer.data_collator, "tokenizer", None) if own is None else own
        ) is None:
            return {}
        try:
            with tempfile.TemporaryDirectory() as folder:
                own.save_pretrained(folder)
                paths = sorted(one for one in Path(folder).rglob("*") if one.is_file())
                return {one.relative_to(folder).as_posix(): one.read_bytes() for one in paths}
        except Exception as error:
            name = self._setup.options.name
            text.warn(f"{name}: not storing the tokenizer ({text.first_line(error)}).")
            return {}

    def _step_ends(self, end: Method, loss: Any, *arguments: Any, **named: Any) -> None:
        if self._is_over:
            return
        self._check_first_step()
        if self._earlier_loss is not None:
            loss += self._earlier_loss.to(loss.device)
        self._loss, self._earlier_loss = loss, None
        end(loss, *arguments, **named)
        state, control = self._trainer.state, self._trainer.control
        stops = control.should_training_stop
        if any(name.startswith("eval_") for name in metrics_of(state)):
            self._evaluations.latest = state.global_step
        if not self.epoch_has_ended:
            # The end of the epoch may yet bring an evaluation, which belongs in this step's frame.
            if _is_whole(state.epoch) or state.global_step >= state.max_steps:
                return
            if control.should_epoch_stop:
                return
            if self._setup.by_epoch and not stops:
                self.loop.note(moment_of(self._setup, state), is_within=True)
                return
            self._is_cut = stops
        elif self._is_cut:
            self.loop.note(moment_of(self._setup, state))
            return

        def metrics() -> dict[str, float]:
            self._evaluations.frame_is_due(state.global_step, is_last)
            return self._unlogged(loss, named.get("learning_rate")) | metrics_of(state)

        is_last = stops or (self.epoch_has_ended and state.epoch >= state.num_train_epochs)
        rest = {"metrics": metrics, "state": self._state, "is_last": is_last}
        self.loop.offer(moment_of(self._setup, state, **rest))

    def _unlogged(self, loss: Any, rate: float | None) -> dict[str, float]:
        """Return what Trainer would have logged, had this been a step to log at."""
        trainer = self._trainer
        found = torch_trainers.learning_rate([trainer.optimizer])
        found |= numbers({"learning_rate": rate})
        if steps := trainer.state.global_step - trainer._globalstep_last_logged:
            found["loss"] = trainer.accelerator.reduce(loss.clone(), "mean").item() / steps
        return found

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        trainer = self._trainer
        callbacks = _exportable([*trainer.callback_handler.callbacks, trainer.control])
        exported = {name: [one.state() for one in same] for name, same in callbacks.items()}
        state = {
            one.name: getattr(trainer.state, one.name) for one in dataclasses.fields(trainer.state)
        }
        state["stateful_callbacks"] = {
            name: same if len(same) > 1 else same[0] for name, same in exported.items()
        }
        scaler = getattr(trainer.accelerator, "scaler", None)
        trained = sharded_state.Trained(trainer.model, [trainer.optimizer])
        shared = {
            "model": trained.weights(),
            "optimizer": trained.optimizer_state(0),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": scaler and scaler.state_dict(),
            "trainer_state": state,
        }
        own = {
            "random": self._random.current(),
            "batches": 0 if _is_whole(trainer.state.epoch) else self._batches,
            "draws": {} if _is_whole(trainer.state.epoch) else self._draws,
            "callbacks": exported,
            "asked_to_stop": trainer.control.should_training_stop
            and trainer.state.global_step < trainer.state.max_steps
            and not any(map(_has_stopped, trainer.callback_handler.callbacks)),
            "outside": [
                one.detach() for one in self._parameters_outside() if not self.loop.ranks.rank
            ],
            "switches": self._flags.changed(),
            "at": [trainer.state.epoch, trainer.state.global_step],
            "loss": (self._loss, trainer._globalstep_last_logged),
        }
        return shared, own

    def _take_batches(self, take: Method, batches: Iterator[Any], *arguments: Any) -> Any:
        if self._is_over:
            return [], None
        if self._own:
            self._replacement, self._own = self._read_again(self._own), None
        return take(self._counting(self._replacement or batches), *arguments)

    def _counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Count batches, and note the random states: the loader prepares each batch ahead."""
        while True:
            self._draws["latest"] = self._random.current()
            if not self._batches:
                self._draws["first"] = self._draws["latest"]
            if (batch := next(batches, self)) is self:
                return
            self._batches += 1
            yield batch

    # Resuming

    def _epoch_begins(self, begin: Method, *arguments: Any, **named: Any) -> Any:
        self._batches, self._replacement, self.epoch_has_ended = 0, None, False
        if alike := self._alike:
            self._alike = None
            self._go_on_alike(alike)
        if own := self._own:
            self._go_on(own)
            if not own["batches"] or self._trainer.args.ignore_data_skip:
                self._own = None
        return begin(*arguments, **named)

    def _restore_callbacks(self, stored: Mapping[str, Any]) -> None:
        for name, same in _exportable(self._trainer.callback_handler.callbacks).items():
            for callback, state in zip(same, stored.get(name, ()), strict=False):
                vars(callback).update(state.get("attributes", {}))

    def _parameters_outside(self) -> list[Any]:
        """List what the optimizer trains beside the model, such as a loss's own classifier."""
        trainer = self._trainer
        if self._is_sharded:
            return []
        inside = set(map(id, trainer.model.parameters()))
        every = (one for group in trainer.optimizer.param_groups for one in group["params"])
        return [one for one in every if id(one) not in inside]

    def _load_parameters_outside(self, stored: Sequence[Any]) -> None:
        for parameter, values in zip(self._parameters_outside(), stored, strict=False):
            if parameter.shape == values.shape:
                tensors.fill(parameter, values)

    def _go_on_alike(self, stored: Mapping[str, Any]) -> None:
        """Restore what is alike on all ranks, which works with any number of them."""
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        self._restore_callbacks(stored["callbacks"])
        self._flags.restore(stored["switches"])
        # Trainer would take one more step before it looked.
        if trainer.state.global_step >= trainer.state.max_steps or any(
            map(_has_stopped, callbacks)
        ):
            self._is_over = trainer.control.should_training_stop = True
        elif stored["asked_to_stop"]:
            torch_trainers.warn_of_going_on(self.loop.title, trainer.state.global_step)

    def _go_on(self, own: Mapping[str, Any]) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._resumed_at = own.get("at")  # which an earlier release did not store
        loss, trainer._globalstep_last_logged = own["loss"]
        trainer._total_loss_scalar -= loss.item()  # which is of this call's steps alone
        if hasattr(trainer, "_tr_loss"):
            trainer._tr_loss.copy_(loss)
        else:  # Transformers 4 has it in a local variable
            self._earlier_loss = loss
        self._random.restore(own["random"])
        if self._is_over:
            return
        torch_trainers.warn_of_persistent_workers(self.loop.title, [handler.train_dataloader])
        if own["batches"] and trainer.args.ignore_data_skip:
            text.warn_inexact(
                f"{self.loop.title}: with ignore_data_skip, this epoch starts from its first "
                "batch again, so the run will not end like an unbroken one."
            )
        if trainer.state.epoch >= 1 and trainer.state.num_train_epochs == sys.maxsize:
            self._resumed_at = None
            text.warn_inexact(
                f"{self.loop.title}: Trainer cannot resume a dataset without a length after "
                "its first pass, so the batches will differ from an unbroken run's."
            )

    def _check_first_step(self) -> None:
        """Check that the first step after resuming was the one that was next."""
        stored, self._resumed_at, state = self._resumed_at, None, self._trainer.state
        if stored is None or self.epoch_has_ended:  # a stream can end before any new step
            return
        planned = math.floor(round(stored[0], 9)), stored[1] + 1
        if (found := (math.ceil(round(state.epoch, 9)) - 1, state.global_step)) != planned:
            place = "epoch {}, step {}".format
            torch_trainers.warn_of_other_place(self.loop.title, place(*planned), place(*found))

    def _read_again(self, own: Mapping[str, Any]) -> Iterator[Any]:
        """Return this epoch's batches, from where the stored run stood."""
        loader, done = self._trainer.callback_handler.train_dataloader, own["batches"]
        epoch, is_stream = int(self._trainer.state.epoch), torch_trainers.is_stream(loader)
        # What a worker draws depends on all the batches that it has made.
        has_workers = self._trainer.args.dataloader_num_workers
        skipped = 0 if is_stream or has_workers else max(done - 2, 0)
        _set_epoch(loader, epoch)
        if skipped:
            loader = sys.modules["accelerate"].skip_first_batches(loader, skipped)
            _set_epoch(loader, epoch)
        self._random.restore(own["draws"]["first"])
        batches = iter(loader)
        for number in range(skipped, done - 1):
            next(batches)
            if number == 0:
                after_first = self._random.current()
        if is_stream and done > 2 and self._random.has_moved(after_first):
            torch_trainers.warn_of_stream(self.loop.title)
        self._random.restore(own["draws"]["latest"])
        next(batches)
        self._random.restore(own["random"])
        self._batches, self._draws = done, dict(own["draws"])
        return batches


def _is_whole(epoch: float) -> bool:
    return abs(epoch - round(epoch)) < 1e-9


def _set_epoch(loader: Any, epoch: int) -> None:
    inner: Any = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
    for one in (loader, inner):
        if hasattr(one, "set_epoch"):
            one.set_epoch(epoch)


def _exportable(callbacks: list[Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for one in callbacks:
        if isinstance(one, sys.modules["transformers.trainer_callback"].ExportableState):
            found.setdefault(type(one).__name__, []).append(one)
    return found


def _has_stopped(callback: Any) -> bool:
    waited = getattr(callback, "early_stopping_patience_counter", 0)
    return bool(waited and waited >= callback.early_stopping_patience)
