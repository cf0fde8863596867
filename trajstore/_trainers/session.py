"""One run of a loop, on any rank: the archive, its recorder, and the state that goes into it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trajstore._base import nesting, secret_files, text
from trajstore._base.fields import FrameFields
from trajstore._base.types import ASSET, Snapshot, tensor_digests
from trajstore._frameworks import loop_states, registry
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.keras import trials
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.torch.distributed import rank_groups
from trajstore._frameworks.tree import Walk
from trajstore._history import attachments, checks
from trajstore._history.history import title_of
from trajstore._storage import locations, urls
from trajstore._trainers import probes, ranks, resume_points, sharded_state
from trajstore._trainers.counts import counts_at
from trajstore._trainers.fit_writer import FitWriter, Position, next_fit
from trajstore._trainers.options import Options
from trajstore.errors import StorageError, UsageError
from trajstore.trajectory import Trajectory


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


@dataclass
class _Loop:
    """The moment as the recorder sees it."""

    run: Trajectory
    source: Callable[[], Any]
    extras: Callable[[Any], Any] | None
    files: Mapping[str, bytes]
    moment: Moment = Moment(0)
    values: dict[str, float] = field(default_factory=dict)
    state: Any = None
    probed: Callable[[], Any] | None = None

    def snapshot(self, with_state: bool) -> Snapshot:
        if member := self.run._member:
            found = member.take(with_state)
            self.probed = probes.of_own_pieces(self.run._history.title, self.source())
            return found
        walk, extras = self._walk(with_state)
        self.probed = probes.of_smallest(walk)
        return self.run._capturer.copy(walk, extras, self.state if with_state else None, with_state)

    def bind(self, with_state: bool) -> tuple[Walk, list[Binding]]:
        """On every rank of a sharded run."""
        (walk, extras), state = self._walk(with_state), self.state if with_state else None
        return walk, self.run._capturer.bindings(walk, extras, state, with_state)

    def _walk(self, with_state: bool) -> tuple[Walk, Any]:
        source = self.source()
        extras = self.extras and self.extras(source)
        walk = self.run._capturer.walk(source, with_state)
        for name, data in self.files.items():
            walk.bindings.append(registry.bind(data, nesting.file_key(name, 0), name, ASSET))
        return walk, extras

    def logs(self) -> dict[str, float]:
        return self.values

    metrics = logs

    def fields(self, with_metrics: bool) -> FrameFields:
        return FrameFields(epoch=self.moment.epoch, step=self.moment.step)

    def probe(self) -> object:
        if self.probed is None and self.run._member:
            self.probed = probes.of_own_pieces(self.run._history.title, self.source())
        if self.probed is None:
            self.probed = probes.of_smallest(self.run._capturer.walk(self.source()))
        return self.probed()

    def stopped_early(self) -> bool:
        return False

    def fit_state(self) -> Mapping[str, np.ndarray]:
        return {}

    def outcome(self) -> Any:
        return None


class Session:
    def __init__(self, options: Options, loop: str, unit: str, source: Callable[[], Any]) -> None:
        """`loop` names the kind of loop, and `unit` the count that labels go by."""
        self._options, self._kind, self._source = options, loop, source
        keep = checks.whole_number(options.name, "keep_states", options.keep_states, 0)
        self._settings = options.settings(unit, keep, sparse=True)
        self.keeps_state = bool(keep or options.state)
        if not options.append:
            trials.refuse_replacing_all(options.name, options.group)
        self._group = trials.group_name(options.group)
        self.title = title_of(name := urls.shown(options.name), self._group)
        sharded = options.sharded or sharded_state.is_sharded(self.title, source())
        self.team = (
            rank_groups.join(name, sharded) if rank_groups.is_wanted(name, sharded) else None
        )
        self.ranks = ranks.OfTeam(self.team) if self.team else ranks.join(options.name, self._group)
        self.opened: Trajectory | None = None  # on each rank that writes
        self.run: Trajectory | None = None  # on the first of them
        self.files: Callable[[], Mapping[str, bytes]] = dict  # that go with every frame
        self._recorder: FitWriter | None = None
        self._origin = self._progress = self._stored = 0
        self._metric_names: set[str] = set()

    def open(self) -> None:
        options, team = self._options, self.team
        if self.ranks.rank and not team:
            return
        # Training without the state of an archive that is there would start its run again.
        must_work = options.resume and options.on_error == "warn" and self._exists()
        with contextlib.nullcontext() if must_work else self._tolerating():
            mode, given = "a" if options.append else "w", options.of_trajectory()
            self.opened = Trajectory(
                options.name, mode, self._group, sharded=team or False, **given
            )
        if (opened := self.opened) is None:
            self.team, self.ranks = None, ranks.Ranks() if team else self.ranks
            return
        opened._capturer.unwraps, self.run = True, None if self.ranks.rank else opened
        self._loop = _Loop(opened, self._source, options.extras, {})
        self._do(lambda: self._prepare(opened))

    def _exists(self) -> bool:
        return locations.exists(locations.locate(self._options.name), self._options.name)

    def leave_to_each_rank(self, keys: Iterable[str]) -> None:
        """These parts are in each rank's own state, so they may differ between the ranks."""
        if self.opened is not None and self.opened._member:
            self.opened._member.share.shard_capturer.kept_apart = list(keys)

    def _prepare(self, run: Trajectory) -> None:
        if self.keeps_state and not run._history.archive.features.state:
            raise UsageError(
                f"{self.title}: keras_gtar's layout holds no training state. Write a .tar."
            )
        resume_points.add_lost_frame(run._writing())
        run._writing().flush() if self.team else run._writing().wait()

    def begin(self, moment: Moment, resumed: Resumed | None, about: Mapping[str, Any]) -> None:
        """`about` is the model's config, or the like."""
        self._progress = self._stored = moment.progress
        if (first := self.ranks.share("start", moment.progress)) not in (None, moment.progress):
            raise UsageError(
                f"{self.title}: rank {self.ranks.rank} starts from count {moment.progress}, and "
                f"rank 0 from {first}. Give every rank the same checkpoint, from an archive on a "
                "file system that all of them share."
            )
        state = None if resumed else self._gather(moment, "begin")
        self._do(lambda: self._begin(moment, resumed, about), state)

    def _begin(self, moment: Moment, resumed: Resumed | None, about: Mapping[str, Any]) -> None:
        run = self._loop.run
        self._write_metadata(run, about)
        at, goes_on = self._position(run, moment, resumed)
        files = {name: secret_files.masked(name, data) for name, data in self.files().items()}
        self._loop.files, self._loop.moment = files, moment
        self._loop.state = self._loop.state and self._loop.state | {"origin": self._origin}
        self._recorder = FitWriter(run._writing(), self._loop, self._settings, at)
        if not goes_on and (self.team or (self._is_built() and not self._is_imported(run, moment))):
            self._recorder.begin()

    def _is_built(self) -> bool:
        """A lazy model has no weights before its first step."""
        walk = self._loop.run._capturer.walk(self._source())
        has_values = not any(one.problem for one in walk.bindings)
        return has_values and all(one.is_built for one in walk.models.values())

    def _is_imported(self, run: Trajectory, moment: Moment) -> bool:
        """Whether the last frame is the trainer's checkpoint, whose file has other names."""
        last = run._history.frame(len(run) - 1) if len(run) and moment.step else None
        if last is None or not last.info.fields.source or last.info.fields.step != moment.step:
            return False
        own = set(tensor_digests(self._loop.snapshot(False)))
        return own.issuperset(map(last.reader.given_digest, last.slots.values()))

    def _write_metadata(self, run: Trajectory, about: Mapping[str, Any]) -> None:
        given = dict(self._options.metadata or {})
        try:
            checks.metadata(self.title, {**about, **given})
        except UsageError as error:
            text.warn(f"not storing the model's config. {error}")
            about = {}
        own = {**about, **given}
        attachments.describe_run(run._writing(), own, own if self._group is None else given)

    def _position(
        self, run: Trajectory, moment: Moment, resumed: Resumed | None
    ) -> tuple[Position, bool]:
        """And whether the loop goes on from the group's last step."""
        unit, infos = self._settings.unit, run._history.group.infos()
        at = next_fit(run._writing(), unit, self._options.step_offset)
        last = next((one for one in reversed(infos) if resume_points.is_trained(one.label)), None)
        at.resumed = next((one for one in infos if resumed and one.id == resumed.frame), None)
        goes_on = resumed is not None and last is not None and last.id == resumed.frame
        count = getattr(at.counts, unit)
        if resumed and at.resumed:
            count = resumed.origin + moment.progress
        elif moment.progress and not (last and last.fields.step == moment.step):
            count = moment.progress + self._options.step_offset  # from a checkpoint of its own
        has_only_begun = len(infos) == 1 and last and last.fields.epoch is None
        if last and last.fields.fit is not None and (goes_on or has_only_begun):
            at.fit, at.counts = last.fields.fit, counts_at(last, unit)
        at.counts, self._origin = at.counts._replace(**{unit: count}), count - moment.progress
        return at, goes_on

    def is_due(self, progress: int) -> bool:
        period = self._options.period
        return progress // period > self._progress // period

    def offer(self, moment: Moment) -> bool:
        """Returns whether it got a frame."""
        is_due = (
            moment.is_last or self.is_due(moment.progress)
        ) and moment.progress != self._stored
        moved, self._progress = moment.progress - self._progress, moment.progress
        if recorder := self._recorder:
            recorder.advance(**{self._settings.unit: moved})
            self._loop.moment = moment
        if is_due:
            self._take_metrics(moment)
            is_due = moment.is_last or self._is_wanted()
        if is_due:
            state, self._stored = self._gather(moment, f"state/{moment.progress}"), moment.progress
            self._do(lambda: recorder and recorder.log(last=moment.is_last), state)
        if recorder and self.team:  # a failure here would be raised on this rank alone
            recorder.epoch_ended(may_write=False)
        elif recorder:
            self._do(recorder.epoch_ended)
        return is_due

    def _take_metrics(self, moment: Moment) -> None:
        values = dict(moment.metrics())
        self._metric_names |= values.keys()
        if self._recorder:
            self._loop.values = values

    def _is_wanted(self) -> bool:
        options = self._options
        if not (options.seconds or options.log_spaced or options.monitor or options.policy):
            return True
        wanted = self._recorder is not None and self._recorder.is_wanted()
        return bool(self.ranks.share(f"wanted/{self._progress}", wanted))

    def _gather(self, moment: Moment, topic: str) -> dict[str, Any] | None:
        if not (self.keeps_state and moment.state):
            return None
        shared, own = moment.state()
        return {
            "loop": self._kind,
            "ranks": self.ranks.gather(topic, loop_states.to_text(own)),
            **shared,
        }

    def _do(self, action: Callable[[], object], state: dict[str, Any] | None = None) -> None:
        """On every rank. The first does it, and in a sharded run the others serve it."""
        if (opened := self.opened) is None:
            return

        def act() -> None:
            # By itself, so that the report of an earlier frame's failure does not cost this one.
            with self._tolerating():
                opened._writing().raise_failures()
            with self._tolerating():
                action()

        self._loop.state = state and state | {"origin": self._origin}
        try:
            opened._member.run("record", act, self._loop.bind) if opened._member else act()
        finally:
            self._loop.state = None

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if self._options.on_error != "warn":
                raise
            text.warn(f"{error} Training goes on.")

    def end(self, moment: Moment | None) -> None:
        """Leave the final weights as the last frame. `moment` is the last that was offered."""
        state = None
        if moment is not None:
            if moment.progress != self._stored:
                self._take_metrics(moment)
            state = self._gather(moment, "end")
        self._do(self._recorder.end if self._recorder else bool, state)
        monitor = self._options.monitor
        if monitor is not None and self._metric_names and monitor not in self._metric_names:
            found = text.listing(sorted(self._metric_names))
            text.warn(f"{self.title}: cannot monitor {monitor!r}: the metrics were {found}.")

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the loop, if anything did."""
        run, recorder, self._recorder = self.opened, self._recorder, None
        self.run = self.opened = None
        if run is None and self.team:
            self.team.end(error)
        try:
            if run is not None:
                with self._tolerating(), contextlib.ExitStack() as stack:
                    stack.callback(run.__exit__, None, error, None)
                    if recorder and not isinstance(error, StorageError):
                        recorder.note_progress()
        except BaseException:
            self.ranks.close(waits=False)
            raise
        self.ranks.close(waits=error is None)
