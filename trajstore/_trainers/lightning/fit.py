"""One `fit` of Lightning's: where its frames are taken, and how its loops go on from one."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trajstore import _secrets
from trajstore._base import text
from trajstore._frameworks import values
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.torch import optimizers
from trajstore._frameworks.training_flags import TrainingFlags
from trajstore._trainers import torch_trainers
from trajstore._trainers.lightning import metrics as lightning_metrics
from trajstore._trainers.lightning import other_callbacks, sharded
from trajstore._trainers.lightning.epoch_hooks import EpochHooks
from trajstore._trainers.lightning.reloads import Reloads
from trajstore._trainers.lightning.start import FitStart, about
from trajstore._trainers.moments import Moment
from trajstore._trainers.setups.resume_check import Ending
from trajstore._trainers.torch_trainers import CallbackSetup, Randomness, Wrappers
from trajstore.errors import UsageError

_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
Method = Callable[..., Any]


class LightningFit:
    def __init__(self, setup: CallbackSetup, trainer: Any, callback: Any, start: FitStart) -> None:
        """Wrap the trainer's loops."""
        self._setup, self._trainer, self._callback, self._start = setup, trainer, callback, start
        self._resumed: Resumed | None = None
        self._step, self._reloads, self._hooks = 0, Reloads(trainer), EpochHooks(trainer)
        self._epochs, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._random = Randomness(
            lambda: [*self._loaders(), *self._loaders(self._batches.val_loop)]
        )
        self._metrics = lightning_metrics.Metrics(trainer)
        self._evaluations = torch_trainers.Evaluations(
            setup.options.name, "Choose `period` and `when` so that they meet."
        )
        self._own: dict[str, Any] | None = None  # this rank's stored state, until it is in place
        self._starts: dict[str, Any] = {}  # the random states that this epoch's batches follow from
        self._planned: Sequence[int] | None = None  # the epoch and batch that a resume goes on at
        self._is_cut = self._has_warned = self._has_ended = False
        self._has_begun = self._has_evaluated = False
        self._wrappers = Wrappers()
        for optimizer in trainer.optimizers:
            self._wrappers.enter(optimizers.keeping_dtypes(optimizer))
        self._wrap(self._epochs, "run", self._run)
        for name, loop in self._reloads.loops.items():  # now, as the sanity check makes one
            self._wrap(loop, "setup_data", partial(self._reloads.set_up, name))

    def resumes(self, resumed: Resumed, step: int) -> None:
        """Take note of a checkpoint, and its step."""
        self._resumed, self._step = resumed, step

    def _wrap(self, loop: Any, name: str, around: Method) -> None:
        # A search for a learning rate runs the same loops, with other callbacks.
        def unless_searching(method: Method, *arguments: Any) -> Any:
            is_ours = self._callback in self._trainer.callbacks
            return around(method, *arguments) if is_ours else method(*arguments)

        self._wrappers.add(loop, name, unless_searching)

    def release(self) -> None:
        self._wrappers.remove()

    def _loaders(self, loop: Any = None) -> list[Any]:
        combined = (loop or self._epochs)._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _run(self, run: Method) -> None:
        trainer, model = self._trainer, self._trainer.lightning_module
        if self._resumed and trainer.global_step != self._step:
            raise UsageError(
                f"{self._setup.options.name}: the checkpoint is of step {self._step}, but "
                f"Lightning is about to start from step {trainer.global_step}. A "
                "LearningRateFinder or BatchSizeFinder causes that: leave it out when there is a "
                "checkpoint."
            )
        self._flags = TrainingFlags({"": model})
        self._loop = self._setup.open(
            self._model, self._resumed, trainer.global_step, trainer.strategy.model
        )
        try:
            schedulers = [one.scheduler for one in trainer.lr_scheduler_configs]
            self._loop.require_storable(trainer.optimizers, schedulers)
            if self._resumed:
                self._go_on(self._resumed)
            self._starts["setup"] = self._random.current()
            self._wrap(self._epochs, "setup_data", self._loaders_are_made)
            self._wrap(self._epochs, "on_advance_start", self._epoch_begins)
            self._wrap(self._batches, "reset", self._reset)
            self._wrap(self._batches, "on_run_start", self._data_begins)
            self._wrap(self._batches, "on_advance_end", self._batch_ends)
            self._wrap(self._epochs, "on_advance_end", self._epoch_ends)
            start_step = trainer.global_step
            run()
            if self._resumed and trainer.global_step == start_step:
                other_callbacks.take_average(trainer)
            self._has_ended = True
        except BaseException as error:
            self._loop.close(error)
            raise
        finally:
            self.release()
        torch_trainers.finish(self._loop)
        self._start.check.end(Ending.LEFT, model)

    def _loaders_are_made(self, make: Method) -> None:
        """Begin the fit once its data is known, so that a refusal comes before any frame."""
        is_first, self._has_begun = not self._has_begun, True  # making them may call this again
        make()
        if is_first:
            start = self._start
            start.loaders_were_made(self._loaders(), lambda: self._epochs.skip)
            epochs = self._epochs.epoch_progress.current.processed
            moment = replace(self._moment(epochs, epochs - 1 if epochs else None), state=None)
            self._loop.begin(moment, self._resumed, about(self._trainer), start.check.setup)

    # Storing

    def _model(self) -> Any:
        model = sharded.model_of(self._trainer)
        if self._has_ended or model is not self._trainer.lightning_module:
            return model
        return other_callbacks.evaluated_model(self._trainer)

    def _moment(
        self, epochs: int, epoch: int | None, last: bool = False, within: bool = False
    ) -> Moment:
        trainer = self._trainer

        def metrics() -> dict[str, float]:
            self._evaluations.frame_is_due(trainer.global_step, last)
            return torch_trainers.learning_rate(trainer.optimizers) | self._metrics.fresh(within)

        progress = epochs if self._setup.by_epoch else trainer.global_step
        state, logged = partial(self._state, within), partial(self._logged, within)
        return Moment(progress, epoch, trainer.global_step, metrics, state, last, logged)

    def _logged(self, within: bool) -> dict[str, float]:
        """Return the metrics where Lightning gives them to a logger, and so reads them anyway."""
        every, step = self._trainer.log_every_n_steps, self._trainer.global_step
        is_due = not within or self._has_evaluated or (every and not step % every)
        return self._metrics.fresh(within) if is_due else {}

    def _batch_ends(self, end: Method, *arguments: Any) -> None:
        self._metrics.add_earlier_batches()
        self._has_evaluated = False
        end(*arguments)
        loop, epoch = self._batches, self._trainer.current_epoch
        if loop._num_ready_batches_reached():
            return
        if loop._should_accumulate():
            if self._has_evaluated:
                moment = self._moment(epoch + 1, epoch, within=True)
                self._loop.note(moment, is_within=self._setup.by_epoch)
            return
        # An epoch that is cut short is stored as it stands, so that a longer run can finish it.
        self._is_cut = loop.done
        if self._is_cut or not self._setup.by_epoch:
            self._loop.offer(self._moment(epoch + 1, epoch, self._is_cut, within=True))
        else:
            self._loop.note(self._moment(epoch + 1, epoch, within=True), is_within=True)

    def _epoch_ends(self, end: Method) -> None:
        end()
        trainer, done = self._trainer, self._trainer.current_epoch
        is_last = (
            0 <= trainer.max_epochs <= done
            or 0 <= trainer.max_steps <= trainer.global_step
            or (trainer.should_stop and self._epochs._can_stop_early)
        )
        if not self._is_cut:
            self._loop.offer(self._moment(done, done - 1, is_last))

    def evaluated(self) -> None:
        self._metrics.evaluated()
        self._has_evaluated = True
        self._evaluations.latest = self._trainer.global_step

    def _state(self, within: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        trainer = self._trainer
        if self._loop.ranks.writing_together:
            checkpoint = sharded.dump_checkpoint(trainer)
        else:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        self._keep_plain_hyper_parameters(checkpoint)
        is_asked = trainer.should_stop and not other_callbacks.is_out_of_time(trainer)
        is_early = any(map(other_callbacks.has_stopped, trainer.callbacks))
        own = {
            "random": self._random.current(),
            "starts": self._starts if within else None,
            "asked_to_stop": is_asked,
            # A stop that waits for `min_epochs` must outlast a kill too.
            "stopped": (trainer.should_stop and is_early)
            or (is_asked and not self._epochs._can_stop_early),
            "reloaded": self._epochs._last_train_dl_reload_epoch,
            "reloads": self._reloads.latest,
            "switches": self._flags.changed(),
            "set_by_hooks": self._hooks.state(),
            "accumulated": trainer.accumulate_grad_batches,
            "loaders": self._epochs._combined_loader._state_dicts(),
            "metrics": self._metrics.state(within),
            "next": [trainer.current_epoch, self._batches.batch_progress.current.ready * within],
        }
        return {"checkpoint": checkpoint}, own

    def _keep_plain_hyper_parameters(self, checkpoint: dict[str, Any]) -> None:
        """Drop hyperparameters that would have to be pickled, since resuming needs none."""
        left_out = []
        for key in _HYPER_PARAMETERS:
            checkpoint.pop(key.replace("hyper_parameters", "hparams_type"), None)
            given, kept = checkpoint.get(key, {}), {}
            for name, value in given.items():
                with contextlib.suppress(TypeError):
                    values.encode(value, lambda tensor, place: None)
                    kept[name] = value
            left_out += [f"{one} ({type(given[one]).__name__})" for one in given if one not in kept]
            checkpoint |= {key: _secrets.masked(kept)} if key in checkpoint else {}
        if left_out and not self._has_warned:
            self._has_warned = True
            text.warn(
                f"{self._loop.title}: the hyperparameters {text.listing(left_out)} are stored "
                "only as text. Resuming works, but `load_from_checkpoint` must be given them."
            )

    # Resuming. Lightning's loops are made to go on as if they had never stopped.

    def _go_on(self, resumed: Resumed) -> None:
        ranks = self._loop.ranks
        own = self._own = resumed.of_rank(self._loop.title, ranks.rank, ranks.size)
        if alike := own or resumed.of_any_rank():
            self._trainer.should_stop |= alike["stopped"]  # a timer may have run out already
            if alike["asked_to_stop"] and not (alike["stopped"] or self._epochs.done):
                torch_trainers.warn_of_going_on(self._loop.title, self._step)
            self._flags.restore(alike["switches"])
            self._hooks.restore(alike.get("set_by_hooks", []))
        if own is None:
            return
        self._planned = own.get("next")  # which an earlier release did not store
        self._epochs._combined_loader_states_to_load = []
        self._metrics.restore(own["metrics"])
        self._reloads.restore(own["reloads"])
        other_callbacks.warn_of_inexact(self._loop.title, self._trainer)
        if own["starts"]:
            # The first epoch's loader is started before any hook.
            self._random.restore(own["starts"]["setup"])

    @property
    def may_load_again(self) -> bool:
        """Whether the checkpoint may yet be needed, to undo what an epoch's hooks do twice."""
        return self._hooks.has_any

    def batch_begins(self) -> None:
        """Check that the first batch after resuming is the one that was next."""
        planned, self._planned, trainer = self._planned, None, self._trainer
        batch = self._batches.batch_progress.current.ready - 1
        found = (trainer.current_epoch, batch, trainer.global_step)
        if planned and found != (*planned, self._step):
            place = "epoch {}, batch {}, step {}".format
            torch_trainers.warn_of_other_place(
                self._loop.title, place(*planned, self._step), place(*found)
            )

    def _forget_restart(self) -> None:
        for loop in (self._epochs, self._batches, self._batches.val_loop):
            loop.on_iteration_done()

    def _epoch_begins(self, begin: Method) -> None:
        if own := self._own:
            torch_trainers.warn_of_persistent_workers(self._loop.title, self._loaders())
            self._epochs._last_train_dl_reload_epoch = own["reloaded"]
            if own["starts"]:  # a callback sets this as an epoch begins, which this one has
                self._trainer.accumulate_grad_batches = own["accumulated"]
            else:
                self._forget_restart()
                self._random.restore(own["random"])
                # A DataLoader starts anew in each epoch, but another kind of loader may go on.
                self._restore_loaders(own, lambda one: not hasattr(one, "batch_sampler"))
                self._own = None
        self._starts["hooks"] = self._random.current()
        with self._hooks.watching():
            begin()
        if own := self._own:
            self._begin_epoch_again(own)

    def _begin_epoch_again(self, own: dict[str, Any]) -> None:
        """Have the script's hooks prepare an epoch that is half done, as they did when it began."""
        self._random.restore(own["starts"].get("hooks", own["starts"]["epoch"]))
        if self._hooks.call_again(self._loop.title):
            self._hooks.restore(own.get("set_by_hooks", []))
            self._flags.restore(own["switches"])
            self._metrics.restore(own["metrics"])

    def _restore_loaders(self, own: dict[str, Any], wanted: Callable[[Any], bool]) -> None:
        stateful = [one for one in self._loaders() if hasattr(one, "load_state_dict")]
        for loader, state in zip(stateful, own["loaders"], strict=True):
            if wanted(loader):
                loader.load_state_dict(state)

    def _reset(self, reset: Method) -> None:
        if self._own:
            self._forget_restart()
        else:
            reset()

    def _data_begins(self, begin: Method, fetcher: Any) -> None:
        own, self._own = self._own, None
        if own is None:
            self._starts["epoch"] = self._random.current()
            begin(fetcher)
            return
        self._starts = own["starts"]
        self._random.restore(self._starts["epoch"])
        if len(own["loaders"]) == len(self._loaders()):
            self._restore_loaders(own, lambda one: True)
            if not self._trainer.current_epoch:
                iter(fetcher)
            begin(fetcher)
        else:
            begin(fetcher)
            self._read_again(fetcher, self._batches.batch_progress.current.ready)
        self._random.restore(own["random"])

    def _read_again(self, fetcher: Any, batches: int) -> None:
        fetcher.fetched -= batches
        for number in range(batches):
            item = next(fetcher)
            if not isinstance(item, tuple):  # `training_step` takes the iterator itself
                next(item)
            if not number:
                after_first = self._random.current()
        if any(map(torch_trainers.is_stream, self._loaders())) and self._random.has_moved(
            after_first
        ):
            torch_trainers.warn_of_stream(self._loop.title)
