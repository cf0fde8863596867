"""Recording a loop that keeps its own count and hands over its own state, on one rank or many.

`Recorder`, Lightning and Hugging Face work this way. Each describes its steps as `Moment`s.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trajstore._base import nesting, secret_files, text
from trajstore._base.fields import FrameFields
from trajstore._base.types import ASSET, FrameInfo, FrameKind, Snapshot, tensor_digests
from trajstore._formats import opening
from trajstore._frameworks import loop_states, registry, trials
from trajstore._frameworks.binding import NOT_BUILT, Binding
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.torch.distributed import ranks, zero
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._history.history import History, title_of
from trajstore._trainers import (
    deepspeed_runs,
    probes,
    rank_states,
    resume_points,
    sharded_state,
    storable,
)
from trajstore._trainers.counts import counts_at
from trajstore._trainers.fit_writer import Position, Settings, next_fit
from trajstore._trainers.loop import Loop
from trajstore._trainers.options import Options
from trajstore._trainers.session import Session
from trajstore._trainers.setups.run_setup import RunSetup
from trajstore.errors import UsageError
from trajstore.trajectory.open_run import OpenRun


@dataclass(frozen=True)
class Moment:
    """A point of training that may get a frame."""

    progress: int  # the loop's own count of epochs or steps
    epoch: int | None = None
    step: int | None = None
    # Each is called on every rank, and only where it is needed.
    metrics: Callable[[], Mapping[str, float]] = dict
    # The trainer's state, which is alike on all ranks; and this rank's own.
    state: Callable[[], tuple[Mapping[str, Any], Any]] | None = None
    is_last: bool = False
    # What the trainer has logged by itself, which takes no waiting for a device.
    logged: Callable[[], Mapping[str, float]] = dict


class MomentLoop(Loop):
    def __init__(
        self,
        options: Options,
        kind: str,
        unit: str,
        source: Callable[[], Any],
        *,
        resumes: bool = False,
        wrapper: Any = None,
    ) -> None:
        """`kind` names the trainer, `unit` is the count in labels, and `source` gives the model.

        `wrapper` is what the trainer has made of the model.
        """
        if not options.append:
            trials.refuse_replacing_all(options.name, options.group)
        group = trials.group_name(options.group)
        title = title_of(options.name, group)
        if zero.is_engine(wrapper):
            TorchModule(wrapper).require_readable(title)
        is_deepspeed = zero.is_engine(wrapper) or deepspeed_runs.is_in(title, source())
        self._notice = deepspeed_runs.NOTICE if is_deepspeed and options.keep_states else None
        if is_deepspeed:
            options = deepspeed_runs.without_state(title, options, resumes=resumes)
        self._options, self._kind, self._source = options, kind, source
        self._keeps_state = bool(options.keep_states or options.state)
        self._hooks = contextlib.ExitStack()
        together = ranks.join(
            options.name, group, options.sharded or sharded_state.is_sharded(title, source())
        )
        if options.dtype and self._keeps_state and together.writing_together:
            together.close(waits=False)
            raise UsageError(
                f"{title}: a sharded run cannot keep its training state and take a `dtype`. Pass "
                "keep_states=0 and no `state`, and resume from the trainer's own checkpoints."
            )
        settings = Settings(unit, options.schedule(sparse=True), options.state, options.keep_states)
        self.session = Session(options, self, settings, together)
        self.title = self.session.title
        self.files: Callable[[], Mapping[str, bytes]] = dict  # that go with every frame
        self._files: Mapping[str, bytes] = {}
        self._moment = Moment(0)
        self._origin = self._stored = 0  # the label of the loop's count 0; the last frame's count
        self._values: dict[str, float] = {}
        self._metric_names: set[str] = set()
        self._state: dict[str, Any] | None = None
        self._own_parts: tuple[list[str], Mapping[str, Any] | None] = [], None
        self._probe: probes.Probe | None = None
        self._changed: Mapping[str, Any] = {}
        self._setup_text: str | None = None  # which goes with every state

    @property
    def ranks(self) -> ranks.Ranks:
        return self.session.ranks

    @property
    def history(self) -> History | None:
        """The history that is being written, on rank 0 alone."""
        run = self.session.run
        return None if run is None or self.ranks.rank else run.history

    @property
    def _run(self) -> OpenRun:
        assert self.session.run is not None
        return self.session.run

    # What a recorder calls

    def open(self) -> None:
        session, together = self.session, self.ranks.writing_together
        if self.ranks.rank and not together:
            return
        with session.opening():
            capturer = session.open().capturer
            capturer.unwraps, capturer.packs_state = True, self._keeps_state
        if self._notice and not self.ranks.rank:
            text.tell(f"{self.title}: {self._notice}")
        if session.run is None and together:
            session.ranks = ranks.Ranks()
        session.write(self._prepare)

    def _prepare(self) -> None:
        writer = self._run.writer
        if self._keeps_state:
            opening.require_packed(
                writer.history.archive.features, self.title, "hold training state"
            )
        resume_points.add_lost_frame(writer)
        if self.ranks.writing_together:
            writer.flush()
        else:
            writer.wait()

    def require_storable(self, optimizers: Iterable[Any], schedulers: Iterable[Any] = ()) -> None:
        """Raise, now or after the first step, if these have state that no frame could take."""
        if self._keeps_state:
            for scheduler in schedulers:
                storable.require(self.title, scheduler)
            self._hooks.enter_context(storable.watch(self.title, optimizers))

    def keep_for_each_rank(self, small: Iterable[str], large: Mapping[str, Any]) -> None:
        """Let parts of the source differ between the ranks. Call this while giving the state.

        That state holds the parts with the `small` keys. The `large` ones are stored beside it.
        """
        self._own_parts = list(small), large

    def begin(
        self,
        moment: Moment,
        resumed: Resumed | None,
        about: Mapping[str, Any],
        setup: RunSetup | None = None,
    ) -> None:
        """Start the fit. `about` is metadata that was found, such as the model's config."""
        if setup is not None:
            self._changed, self._setup_text = setup.changed, setup.to_text()
        self._moment = moment
        self.session.progress = self._stored = moment.progress
        if (first := self.ranks.share("start", moment.progress)) not in (None, moment.progress):
            raise UsageError(
                f"{self.title}: rank {self.ranks.rank} starts from count {moment.progress}, and "
                f"rank 0 from {first}. Give every rank the same checkpoint, from an archive on a "
                "file system that all of them share."
            )
        with contextlib.nullcontext() if resumed else self.collected_state("begin"):
            self.session.write(lambda: self._begin(resumed, about))

    def _begin(self, resumed: Resumed | None, about: Mapping[str, Any]) -> None:
        at, goes_on = self._position(resumed, self._choose_run(resumed))
        at.changed = self._changed
        self._files = {name: secret_files.masked(name, data) for name, data in self.files().items()}
        fit = self.session.start_fit(at, about)
        if not goes_on and self._is_built() and not self._is_imported():
            fit.begin()

    def _choose_run(self, resumed: Resumed | None) -> FrameInfo | None:
        """Return the frame that the loop goes on from. If there is none, it is a new run."""
        infos = self._run.history.group.with_dropped() if resumed else []
        if own := [info for info in infos if resumed and info.id == resumed.frame]:
            return own[0]
        if self._is_built() and self._is_imported():
            return self._run.history.group.info(len(self._run.history) - 1)
        return self.session.choose_run(
            lambda: self.snapshot(False) if self._is_built() else None,
            is_under_way=bool(self._moment.progress),
        )

    def _is_built(self) -> bool:
        """Whether the model has weights. A lazy one gets them in its first step."""
        if self.ranks.writing_together:
            return True
        walk = self._run.capturer.walk(self._source())
        has_values = not any(one.problem == NOT_BUILT for one in walk.bindings)
        return has_values and all(one.is_built for one in walk.models.values())

    def _is_imported(self) -> bool:
        """Whether the last frame is the trainer's checkpoint, whose file has other names."""
        history, step = self._run.history, self._moment.step
        last = history.frame(len(history) - 1) if len(history) and step else None
        if last is None or self.ranks.writing_together:
            return False
        if not last.info.fields.source or last.info.fields.step != step:
            return False
        own = set(tensor_digests(self.snapshot(False)))
        return own.issuperset(map(last.reader.given_digest, last.slots.values()))

    def _position(self, resumed: Resumed | None, origin: FrameInfo | None) -> tuple[Position, bool]:
        """Return where the history goes on, and whether that is from the group's last step."""
        moment, unit, offset = self._moment, self.session.settings.unit, self._options.step_offset
        infos, at = self._run.history.group.with_dropped(), next_fit(self._run.writer, unit, offset)
        last = next((one for one in reversed(infos) if one.kind is not FrameKind.END), None)
        at.origin = origin
        goes_on = resumed is not None and last is not None and last.id == resumed.frame
        count = getattr(at.counts, unit)
        if resumed and origin and origin.id == resumed.frame:
            count = resumed.origin + moment.progress
        elif moment.progress and not (last and last.fields.step == moment.step):
            count = moment.progress + offset  # from a checkpoint of the trainer's own
        has_only_begun = len(infos) == 1 and last and last.fields.epoch is None
        if last and last.fields.fit is not None and (goes_on or has_only_begun):
            at.fit, at.counts = last.fields.fit, counts_at(last, unit)
        at.counts, self._origin = at.counts._replace(**{unit: count}), count - moment.progress
        return at, goes_on

    def offer(self, moment: Moment) -> bool:
        """Count a moment, give it a frame if one is due, and return whether it got one."""
        session, self._moment = self.session, moment
        session.advance(**{session.settings.unit: moment.progress - session.progress})
        if moment.progress == self._stored:
            session.progress, is_stored = moment.progress, False
        elif is_stored := session.store_if_due(moment.progress, is_last=moment.is_last):
            self._stored = moment.progress
        if not is_stored:
            self.note(moment)
        session.step_ended()
        return is_stored

    def note(self, moment: Moment, *, is_within: bool = False) -> None:
        """Keep what a moment has logged. `is_within` says that it lies between two counts."""
        self.session.note(moment.logged(), moment.epoch, moment.step, is_within=is_within)

    def end(self, *, with_state: bool) -> None:
        """Leave the final weights as the last frame, with the last moment's state if asked."""
        if with_state and self._moment.progress != self._stored:
            self.collect_metrics()
        with self.collected_state("end") if with_state else contextlib.nullcontext():
            self.session.end_fit()
        monitor = self._options.monitor
        if monitor is not None and self._metric_names and monitor not in self._metric_names:
            found = text.listing(sorted(self._metric_names))
            text.warn(f"{self.title}: cannot monitor {monitor!r}: the metrics were {found}.")

    def close(self, error: BaseException | None = None) -> None:
        self._probe = None
        self._hooks.close()
        self.session.close(error)

    # What the session calls

    def collect_metrics(self) -> None:
        self._values = dict(self._moment.metrics())
        self._metric_names |= self._values.keys()

    @contextlib.contextmanager
    def collected_state(self, topic: str) -> Iterator[None]:
        if self._keeps_state and self._moment.state:
            shared, own = self._moment.state()
            (small, large), self._own_parts = self._own_parts, ([], None)
            of_ranks = rank_states.collect(self.ranks, topic, own, large)
            self._state = {"loop": self._kind, "ranks": of_ranks.texts, **shared}
            self._state["setup"] = self._setup_text
            if of_ranks.large:
                self._state[loop_states.LARGE_VALUES] = of_ranks.large
            if (run := self.session.run) is not None and run.rank_writer:
                stored_apart = f"{nesting.LOOP}/{loop_states.LARGE_VALUES}"
                kept_apart = [*small, *of_ranks.differing, stored_apart]
                run.rank_writer.share.shard_capturer.kept_apart = kept_apart
        try:
            yield
        finally:
            self._state = None

    def snapshot(self, with_state: bool) -> Snapshot:
        if rank_writer := self._run.rank_writer:
            found = rank_writer.take(with_state)
            self._probe = probes.of_own_pieces(self.title, self._source())
            return found
        walk, extras, state = self._walk(with_state)
        self._probe = probes.of_smallest(walk)
        return self._run.capturer.copy(walk, extras, state, with_state)

    def bind(self, with_state: bool) -> tuple[Walk, list[Binding]]:
        walk, extras, state = self._walk(with_state)
        return walk, self._run.capturer.bindings(walk, extras, state, with_state)

    def _walk(self, with_state: bool) -> tuple[Walk, Any, dict[str, Any] | None]:
        """Return all that goes into a frame: the model, its extras and the loop's state."""
        source = self._source()
        extras = self._options.extras and self._options.extras(source)
        walk = self._run.capturer.walk(source, with_state)
        for name, data in self._files.items():
            walk.bindings.append(registry.bind(data, nesting.file_key(name, 0), name, ASSET))
        state = self._state | {"origin": self._origin} if with_state and self._state else None
        return walk, extras, state

    def logs(self) -> dict[str, float]:
        return self._values

    def fields(self, with_metrics: bool) -> FrameFields:
        return FrameFields(epoch=self._moment.epoch, step=self._moment.step)

    def probe(self) -> object:
        if self._probe is None and self._run.rank_writer:
            self._probe = probes.of_own_pieces(self.title, self._source())
        if self._probe is None:
            self._probe = probes.of_smallest(self._run.capturer.walk(self._source()))
        return self._probe()
