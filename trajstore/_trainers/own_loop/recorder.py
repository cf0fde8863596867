"""`Recorder`, the logger for a training loop of one's own."""

import builtins
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trajstore._base import text
from trajstore._base.containers import leaves
from trajstore._base.types import STATE
from trajstore._frameworks import loop_states, randomness
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.torch import torch_values
from trajstore._frameworks.torch.distributed import zero
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.training_flags import TrainingFlags
from trajstore._frameworks.tree import Plain, Walk
from trajstore._history import checks
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._trainers import rank_states, resume_points, runs
from trajstore._trainers.counts import counts_at
from trajstore._trainers.moments import Moment, MomentLoop
from trajstore._trainers.options import Options, RecorderKeywords, takes
from trajstore._trainers.own_loop import jax_mistakes, rank_values, resuming, source_setup, sources
from trajstore._trainers.own_loop.data_loaders import DataLoaders
from trajstore._trainers.own_loop.optimizer_watch import OptimizerWatch
from trajstore._trainers.own_loop.remaining import Remaining
from trajstore._trainers.setups import settings
from trajstore._trainers.setups.resume_check import Ending, SetupCheck
from trajstore._trainers.setups.run_setup import SIMILAR_LENGTH
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.frame import unwrap

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SMALL = 1 << 18  # bytes of a part that is checked for changes after `log`


@takes(RecorderKeywords)
class Recorder:
    """Logs a training loop of your own: a frame on entering, and another at each `log`.

    The latest training state is kept beside the archive. With `resume`, entering restores the
    source and the global random states from it, and `range` leaves out the counts that are done.

    Under `torch.distributed`, use it on every rank. Rank 0 writes; but if the model is sharded,
    every rank writes what it holds.

    Args:
        source: What to store: anything that `Trajectory.append` takes, such as a dict of a model
            and its optimizer.

    Example:
        parts = {"model": model, "optimizer": optimizer}
        with trajstore.Recorder("run.tar", parts, resume=True) as recorder:
            for epoch in recorder.range(100):
                recorder.log({"loss": train_one_epoch()})
    """

    def __init__(
        self, filename: str | os.PathLike[str], source: Any, **options: "Unpack[RecorderKeywords]"
    ) -> None:
        own = Options.given(filename, options, RecorderKeywords)
        is_partial = own.include is not None or own.exclude
        if own.resume and (not own.append or is_partial or not (own.keep_states or own.state)):
            raise UsageError(
                f"{own.name}: `resume` goes on from the whole source and its state, so it cannot "
                "go with append=False, keep_states=0, `include` or `exclude`."
            )
        self._options = replace(own, keep_states=0) if is_partial else own
        self._name = own.name
        self._source, self._is_replaced = source, False
        self._handed: tuple[Any, list[int]] | None = None
        self._loop: MomentLoop | None = None
        self._is_unread = False  # a restored source, which only `source` gives to the loop

    @property
    def source(self) -> Any:
        """The source, as restored or as last logged, without its `State` marks."""
        self._adopt_handed()
        bare, self._is_unread = self._walk().result(), False
        self._handed = None if bare is self._source else (bare, _identities(bare))
        return bare

    @source.setter
    def source(self, source: Any) -> None:
        self._source, self._is_replaced, self._handed = source, True, None

    def _adopt_handed(self) -> None:
        """Take over what the caller assigned to in `source`, which was a copy without marks."""
        if self._handed and _identities(self._handed[0]) != self._handed[1]:
            self.source = self._handed[0]

    def _walk(self) -> Walk:
        return Walk(self._name, self._source, is_target=True)

    def __enter__(self) -> "Recorder":
        if self._loop:
            raise UsageError(f"{self._name}: this Recorder is in use already.")
        walk = self._walk()
        loop = self._loop = MomentLoop(
            self._options,
            resuming.LOOP,
            "epochs",
            lambda: self._source,
            resumes=self._options.resume,
        )
        self._state = functools.partial(self._state_in, loop)
        self._moment = Moment(0, state=self._state)
        self._stop: int | None = None
        self._random: Mapping[str, Any] | None = None  # as restored, until training goes on
        self._pass: int | None = None  # the count that `range` has given out
        self._passed = 0  # how far it came, with or without a `log`
        self._logs_within = self._left_after_log = self._checks_order = False
        self._first: jax_mistakes.FirstPass | None = None
        self._watch: OptimizerWatch | None = None
        self._logged: str | None = None  # this rank's own state at the last frame
        self._marked = walk.marked
        self._ending = Ending.LEFT
        # A resumed loop may turn out to have nothing left to train, and then be refused.
        self._has_announced, self._may_be_over = False, False
        self._undo: Callable[[], None] | None = None
        try:
            modules = source_setup.modules_of(walk)
            self._flags = TrainingFlags(modules, walk.nnx_objects)
            self._loaders, self._stored_loaders = DataLoaders(loop.title, self._source), None
            self._check = self._describe(loop, walk)
            loop.require_storable(sources.optimizers_in(self._source))
            loop.open()
            if (run := loop.session.run) is not None:
                run.capturer.marked = walk.marked
            resumed = self._resume(loop) if self._options.resume else None
            self._check.begin()
            if resumed is None:
                self._announce(is_over=False)
                self._go_on_from_parent(loop)
            self._moment = replace(self._moment, step=self._step(walk, self._moment.step))
            loop.begin(self._moment, resumed, source_setup.about(walk), self._check.setup)
            self._first = jax_mistakes.FirstPass(loop.title, self._walk(), self._options.resume)
            has_tensors = any(torch_values.is_tensor(one.value) for one in walk.bindings)
            if self._options.resume and (modules or has_tensors):
                self._watch = OptimizerWatch(loop.title, self._walk)
        except BaseException as error:
            self._loop = None
            loop.close(error)
            raise
        self._options = replace(self._options, append=True)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        loop, self._loop = self._loop, None
        assert loop
        try:
            if self._watch:
                self._watch.release()
            if error is None:
                self._adopt_handed()
                self._refuse_if_over()
                self._announce(is_over=True)
                loop.end(with_state=True)
            self._note_ending(error)
            if error is None and self._left_after_log and self._options.resume:
                text.warn(
                    f"{loop.title}: the loop was left after `log`, so it will train on if the "
                    "script is run again. To have it stay stopped, keep the reason in a `State`, "
                    "and `break` first in the loop."
                )
        except BaseException as failure:
            loop.close(failure)
            raise
        loop.close(error)

    def _describe(self, loop: MomentLoop, walk: Walk) -> SetupCheck:
        options = self._options
        setup = settings.with_context(
            source_setup.describe(walk, self._source), options.metadata, options.group
        )
        setup = replace(self._loaders.added_to(setup), ranks=loop.ranks.size)
        return SetupCheck(loop.title, self._source, setup, loop.ranks.rank, "leave out `resume`")

    def _note_ending(self, error: BaseException | None) -> None:
        ending = Ending.STOPPED_EARLY if self._left_after_log else self._ending
        # After an error the device may be unusable, and that error is the one to report.
        with contextlib.suppress(Exception) if error else contextlib.nullcontext():
            overridden = source_setup.overridden(self._walk())
            self._check.end(Ending.ERROR if error else ending, self._source, overridden)

    def _resume(self, loop: MomentLoop) -> Resumed | None:
        frame, refusal = None, None
        if loop.history is not None:
            try:
                frame = self._checked(loop.history, resuming.frame_to_resume(loop.history))
            except UsageError as error:
                refusal = str(error)
        own = [None if frame is None else frame.info.id, refusal]
        wanted, refusal = loop.ranks.share("resume", own) or (None, None)
        if refusal is not None:
            raise UsageError(refusal)
        if wanted is None:
            return None
        with contextlib.ExitStack() as stack:
            group = loop.ranks.writing_together
            agree = stack.enter_context(group.together("resume")) if group else None
            if frame is None:
                history = stack.enter_context(
                    resume_points.opened(loop.session.location, self._options.group)
                )
                frame = None if history is None else resuming.frame_to_resume(history)
            if frame is None or frame.info.id != wanted:
                raise UsageError(
                    f"{loop.title}: rank {loop.ranks.rank} does not see the frame that rank "
                    "0 resumes from. Put the archive on a file system that all ranks share."
                )
            return self._restore(loop, frame, agree or (lambda: None))

    def _checked(self, history: History, frame: StoredFrame | None) -> StoredFrame | None:
        """Return the frame if it is of this script's run, and else raise."""
        if frame is None:
            return None
        self._check.stored = resuming.stored_run(history, frame, self._walk())
        changes = self._check.changes()
        if runs.is_start(frame.info, -1) and (changes.certain or changes.uncertain):
            self._check.stored = None  # nothing was trained, so there is nothing to refuse
            return None
        self._check.refuse_other_run()
        may_refuse = changes.uncertain or self._check.is_second_model()
        if may_refuse and self._entered().ranks.size == 1:
            self._undo = resuming.backup(self._name, self._source, frame)
        return frame

    def _refuse_if_over(self, *, nearly: bool = False) -> None:
        """Raise if a loop that trains (nearly) nothing would be left with another one's result."""
        if self._may_be_over:
            try:
                self._check.refuse_other_run(is_over=not nearly, is_nearly_over=nearly)
            except UsageError:
                if self._undo:
                    self._undo()
                raise

    def _announce(self, *, is_over: bool) -> None:
        if self._has_announced:
            return
        self._has_announced = True
        self._check.announce(is_over=is_over)
        if self._stored_loaders and not is_over:
            self._loaders.warn_of_inexact(self._stored_loaders)

    def _restore(self, loop: MomentLoop, frame: StoredFrame, agree: Callable[[], None]) -> Resumed:
        info, found = frame.info, loop_states.of_loop(frame, resuming.LOOP, lambda stored: None)
        before = rank_values.marked_data(self._source, self._marked)
        restored = resuming.restore(self._name, self._source, frame, agree)
        if found is None:
            text.warn_inexact(
                f"{frame.title} has no random state, so the run goes on from it, but will not end "
                "bit for bit like an unbroken one."
            )
            found = {"count": counts_at(info).epochs}, Resumed(info.id, 0, [])
        state, resumed = found
        # A source that the loop replaces stays as it was in an unbroken run: others may use it.
        self._is_replaced = state.get("is_replaced", False)
        self._source = restored if self._is_replaced else sources.put_back(self._source, restored)
        self._is_unread, self._may_be_over = self._is_replaced, True
        self._logs_within = state.get("logs_within", False)
        self._flags.restore(state.get("switches", {}))
        self._moment = Moment(
            state["count"], info.fields.epoch, info.fields.step, state=self._state
        )
        ranks = loop.ranks
        if resumed.ranks and (own := resumed.of_rank(loop.title, ranks.rank, ranks.size)):
            if ranks.rank:
                parts = own["parts"] | rank_states.large_values(state, ranks.rank)
                self._source = rank_values.put(
                    self._source, self._walk(), self._marked, before, parts
                )
                rank_values.warn_of_shared(loop.title, own, resumed.of_any_rank() or {})
            self._restore_draws(own, state["count"])
        return resumed

    def _restore_draws(self, own: Mapping[str, Any], count: int) -> None:
        """Restore what decides the next batches and random numbers."""
        if stored := own.get("loaders"):
            self._loaders.restore(stored)
            self._stored_loaders = stored
        randomness.restore(own["random"])
        self._random = own["random"] if count else None

    def _go_on_from_parent(self, loop: MomentLoop) -> None:
        """Let a branch draw what its parent's run drew next, unless it has another seed."""
        if (parent := self._options.parent) is not None:
            setup, step = self._check.setup, self._step(None, None)
            resumed = resuming.of_parent(unwrap(parent), setup, step)
            if own := resumed and resumed.of_rank(loop.title, loop.ranks.rank, loop.ranks.size):
                self._restore_draws(own, 1)

    def _state_in(self, loop: MomentLoop) -> tuple[Mapping[str, Any], Any]:
        own: dict[str, Any] = {"random": randomness.current(), "parts": {}}
        own["loaders"] = self._loaders.state()
        if loop.ranks.size > 1:
            every = {key: one.get() for key, one in rank_values.objects(self._walk()).items()}
            every |= rank_values.marked_data(self._source, self._marked)
            own["parts"], large = rank_values.by_size(every)
            loop.keep_for_each_rank(own["parts"], large)
        shared = {"count": self._moment.progress, "switches": self._flags.changed()}
        return shared | {"is_replaced": self._is_replaced, "logs_within": self._logs_within}, own

    def _step(self, walk: Walk | None, given: Any) -> int | None:
        """Return the given step, or else a PyTorch optimizer's if it counts its steps."""
        if given is None:
            found = [one.of for one in (walk or self._walk()).receivers]
            steps = [zero.step_of(one.module) for one in found if isinstance(one, TorchModule)]
            steps += (one.step() for one in found if isinstance(one, Stateful))
            given = next((one for one in steps if one is not None), None)
        return None if given is None else checks.count(self._name, "step", given)

    def log(
        self,
        metrics: Mapping[str, Any] | None = None,
        step: int | None = None,
        *,
        source: Any = None,
    ) -> None:
        """Count one epoch, or whatever the loop counts, and store a frame if one is wanted.

        Call it last in the loop.

        Args:
            metrics: Numbers to store, by name. They go into `run.logs`, and with the frame if any.
            step: The optimizer's step. By default a PyTorch optimizer in the source is asked.
            source: Takes the old source's place, for a loop that makes new trees, as JAX does.
        """
        loop = self._entered()
        checked = checks.metrics(loop.title, metrics)
        self._may_be_over, self._undo = False, None
        self._announce(is_over=False)
        if self._is_unread:
            raise UsageError(
                f"{loop.title}: the run was resumed, but the loop has trained its own, "
                "untrained tree. Begin with `tree = recorder.source`."
            )
        self._adopt_handed()
        if source is not None:
            self.source = source
        if first := self._first:
            self._first = None
            first.check(self._walk())
        if self._watch:
            self._watch.logged()
        count = self._next_count()
        is_last = count == self._stop and not self._logs_within
        if step is not None or is_last or loop.session.is_due(count):
            step = self._step(None, step)
        self._random = self._logged = None
        self._moment = Moment(
            count, count - 1, step, checked.copy, self._state, is_last, logged=checked.copy
        )
        if loop.offer(self._moment) and self._checks_order:
            self._logged = self._fingerprint()

    def _next_count(self) -> int:
        """Return the count for this `log`. A pass of `range` counts even if it did not log."""
        done = self._moment.progress
        if self._pass is not None and done > self._pass and not self._logs_within:
            self._logs_within = True
            if self._options.resume:
                text.warn(self._out_of_step("cannot be resumed"))
        return max(done, self._pass or 0) + 1

    def _out_of_step(self, result: str) -> str:
        return (
            f"{self._name}: `log` was called several times in one pass of "
            f"`recorder.range`, so the loop {result}. Call it once, or let `range` count what "
            "`log` counts."
        )

    def range(self, stop: int) -> Sequence[int]:
        """Return the counts that are still to do, for the loop to iterate over.

        Args:
            stop: How many epochs, or whatever the loop counts, the whole run has.
        """
        stop = checks.whole_number(self._entered().title, "stop", stop, 0)
        if self._logs_within and self._first:
            raise UsageError(self._out_of_step("cannot tell which passes are done"))
        start = self._passed if self._logs_within else max(self._moment.progress, self._passed)
        # With a lower `stop`, another range may follow this one.
        if 0 <= stop - start < SIMILAR_LENGTH * start:
            self._refuse_if_over(nearly=stop > start)
        return Remaining(builtins.range(start, stop), self._iterate)

    def _iterate(self, counts: builtins.range) -> Iterator[int]:
        if self._random and counts.stop >= counts.start:  # setting up may have drawn from them
            randomness.restore(self._random)
            self._random = None
        self._stop, self._checks_order = counts.stop, self._options.resume
        try:
            for count in counts:
                self._pass, self._ending = count, Ending.LEFT
                self._announce(is_over=False)
                yield count
                if self._logged and self._logged != self._fingerprint():
                    self._checks_order = False
                    text.warn(
                        f"{self._name}: a scheduler, a `State` or a random state changed "
                        "after `log`. A resumed run would miss that, so end the loop with `log`."
                    )
                self._logged, self._pass, self._passed = None, None, count + 1
            self._ending = Ending.FINISHED
        finally:
            left = self._pass
            self._left_after_log = left is not None and left < self._moment.progress < counts.stop
            self._pass, self._checks_order = None, False

    def _fingerprint(self) -> str:
        walk = self._walk()
        plain = (one.of for one in walk.receivers if one.role == STATE)
        found = [one.old for one in plain if isinstance(one, Plain)]
        found += [one.get() for one in rank_values.objects(walk).values()]
        small = [one for one in found if rank_values.size_of(one) <= _SMALL]
        return loop_states.to_text([randomness.current(), small])

    def _entered(self) -> MomentLoop:
        if self._loop is None:
            raise UsageTypeError(f"{self._name}: use the Recorder in a `with` block.")
        return self._loop


def _identities(tree: Any) -> list[int]:
    return list(map(id, leaves(tree, (dict, list))))
