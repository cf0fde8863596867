"""Writing one group's new frames into stretches, and dropping those that `keep` does not choose."""

from collections.abc import Callable
from dataclasses import asdict, replace

from trajstore._base import on_disk, sizes, text
from trajstore._base.on_disk import Values
from trajstore._base.types import FrameInfo, NewFrame, Schema, Snapshot
from trajstore._formats.sharded import places as part_places
from trajstore._formats.sharded import stubs
from trajstore._formats.stretches import places
from trajstore._formats.stretches.writing import StretchedGroupWriter
from trajstore._history import frozen, metrics
from trajstore._history.history import title_of
from trajstore._history.quota import chains, cleaning
from trajstore._history.quota.inventory import Run
from trajstore._history.quota.keeper import Keeper
from trajstore._history.quota.needs import BYTES_A_FILE, Need, most_bytes
from trajstore._history.quota.rules import NO_QUOTA, Quota
from trajstore._storage.metering import Meter

_LEAST_SHARE = 0.85  # what trained float32 values take, if each frame is coded alone


class KeptGroup(StretchedGroupWriter):
    archive: Keeper

    def __init__(self, archive: Keeper, name: str | None) -> None:
        super().__init__(archive, name)
        self.quota: Quota = NO_QUOTA
        self._title = title_of(archive.reader.name, name)
        self._need = Need(self.reader.key)
        # The bytes of the last frame, of the last to start a chain, and of the group's first.
        self._last_cost = self._first_cost = self._oldest_cost = 0
        self._opened = ""  # the stretch of the last frame
        self._parts_bytes = 0  # that the ranks may write for the next frame
        self._is_first_checked = self._is_metric_missed = False
        self._checked_need, self._has_warned = 0.0, False

    def expect_snapshots(self, frame: Snapshot, state: Snapshot | None, states: int) -> None:
        """Take note of what is to be written. Frozen weights take room only once."""

        def moving(snapshot: Snapshot) -> int:
            return most_bytes(snapshot.schema, set(frozen.frozen_slots(snapshot)))

        self.expect(moving(frame), moving(state) if state else 0, states)

    def expect(self, frame: int, state: int, states: int) -> None:
        """Note the most that the next frame and its state take, and how many states stay."""
        keep = self.quota.rules.keep
        frames = (keep.last or 1) + (keep.best or 1) if keep else 2
        first = frame if self.quota.keeps_first and not len(self.reader) else 0
        counts = states + 1 if state else 0, state, self._need.stored_state
        self._need = Need(self.reader.key, frames, frame, first, *counts)
        self._warn_if_tight()

    def _warn_if_tight(self) -> None:
        """Say so once, if the quota is unlikely to hold what must stay."""
        most, need = self.archive.max_size, self._need
        if not most or self.quota.is_quiet or self._has_warned:
            return
        raw, share = need.bytes_with(0), self._share_after_coding()
        # Only when the need has grown, as it does when an optimizer makes its slots.
        if raw * share > 1.02 * self._checked_need:
            self._checked_need = raw * share
            if (enough := self.archive.enough_for(need)) - raw * (1 - share) > most:
                self._has_warned = True
                text.warn(
                    f"{self._title}: `max_size`, {text.size(most)}, may be too small for "
                    f"{need.in_words()}. If so, a later frame will be refused. "
                    f"{sizes.rounded_up(enough)} is sure to be enough."
                )

    def _share_after_coding(self) -> float:
        """Guess how much of their raw size the frames will take, from the first one's."""
        if not self._oldest_cost and len(self.reader):
            self._oldest_cost = self.reader.stored_bytes(self.reader.info(0))
        return min(max(self._oldest_cost / max(self._need.frame, 1), _LEAST_SHARE), 1.0)

    def write_beside(self, write: Callable[[Meter], object]) -> None:
        """Write a state file within the quota."""
        keeper, need = self.archive, self._need

        def measured() -> None:
            before = keeper.meter.used
            write(keeper.meter)
            self._need = replace(need, stored_state=keeper.meter.used - before)

        likely, replaces = self._likely_state(), keeper.count_states(need.group) >= need.states - 1
        keeper.within_quota(measured, likely, 2 * need.state, need, is_passing=replaces)

    def require_room_for_the_next_state(self) -> None:
        """Refuse now, and not hours later, if one state cannot be written beside another."""
        if not self.archive.can_ever_fit(int(0.98 * self._need.stored_state)):
            raise self.archive.too_small(self._need)

    def _likely_state(self) -> int:
        need = self._need
        if self._parts_bytes or not need.state:
            return 0
        # A state is soon as large as the last, but an optimizer starts with zeros or with nothing.
        return min(int(1.01 * need.stored_state), need.state) or need.state // 2

    def write_record(self, write: Callable[[], object], size: int) -> None:
        self.archive.within_quota(
            write, size, 2 * size + BYTES_A_FILE, replace(self._need, first=2 * size)
        )

    def folder_for_parts(self, frame: NewFrame) -> str:
        """Make room for the parts that the ranks are about to write, and return their folder."""
        keeper, need = self.archive, self._need
        self._parts_bytes = need.frame
        keeper.require_room(need.frame + need.state + 4 * BYTES_A_FILE, need)
        name = None
        if self.first_table() or not self.quota.keeps_first:
            link = self._link(frame, is_lossy=False)
            has_parts = link and link.base.location.has_parts
            name = link.base.location.name if link and has_parts else places.new_name()
            keeper.busy.add(name)
        return part_places.of_group(keeper.reader.id, self.reader.key, name)

    def write_frame(self, frame: NewFrame, superseding: int | None) -> None:
        keeper, most = self.archive, 2 * most_bytes(frame.snapshot.schema) + frame.snapshot.nbytes
        if frame.tolerance and keeper.max_size:  # it may have to be written again
            frame.snapshot.read_only()
        keeper.interval = frame.keyframe_interval
        likely = 0 if stubs.is_stub(frame.snapshot.schema) else self._likely_frame()
        keeper.within_quota(lambda: self._write(frame), likely, most, self._need)

    def _likely_frame(self) -> int:
        return self._parts_bytes or int(1.02 * max(self._last_cost, self._first_cost))

    def write_values(self, position: int, snapshot: Snapshot, max_memory: int | None) -> None:
        """Store a frame anew with these tensors, since a stretch holds only whole frames."""
        info = self.reader.info(position)
        stored = self.reader.open(info)
        slots, specs = range(len(stored.schema.tensors)), list(stored.schema.tensors)
        values: list[Values] = list(map(stored.unread, slots))
        bounds = list(map(stored.bound, slots))
        places_of = {(one.role, one.key): at for at, one in enumerate(specs)}
        for spec, given in zip(snapshot.schema.tensors, snapshot.values, strict=True):
            if (at := places_of.get((spec.role, spec.key))) is None:
                specs.append(replace(spec, alias_of=None))
                values.append(given)
                bounds.append(0.0)
            else:
                values[at], bounds[at] = given, 0.0
        schema = Schema(tuple(specs), stored.schema.tree)
        whole = Snapshot(schema, on_disk.as_arrays(values), stored.models())
        frame = NewFrame(info, whole, stored.metadata, self.archive.interval, max_memory=max_memory)
        self.write_frame(replace(frame, inherited_bounds=tuple(bounds)), position)

    def _write(self, frame: NewFrame) -> None:
        keeper, is_stub = self.archive, stubs.is_stub(frame.snapshot.schema)
        if self.quota.is_set and not self.quota.is_quiet:
            self.write_rules(asdict(self.quota.rules))
        if keeper.max_size:
            keeper.note_quota(keeper.max_size)
        name = part_places.stretch_of(stubs.folder_of(frame.snapshot)) if is_stub else None
        if (first := self.first_table()) is None and name is None:
            if self.quota.keeps_first or is_stub:
                info = self.write_first(frame, is_whole=True)
                self.add(info, frame, info.location)
                self._is_first_checked = True
                return
            if slots := frozen.frozen_slots(frame.snapshot):
                alone = replace(frame.snapshot.with_slots(slots), models=())
                shared = replace(frame, snapshot=alone, inherited_bounds=(), scales=())
                first = self.write_first(shared, is_whole=False).location
        base = self.base_for(frame)
        link = self._link_in(name) if name else self._link(frame, bool(frame.tolerance))
        keeper.close_stretches(keeper.open_names() - self._own(link))
        stretch = (
            keeper.stretch_at(link.base.location) if link else keeper.new_stretch(self.reader, name)
        )
        self._opened = stretch.name
        try:
            previous = link.base.location.table if link else first
            info = stretch.write(frame, previous, base, self._is_first_checked and not link)
            stretch.flush(final=False)
        except BaseException:
            if not link:
                keeper.discard([stretch.name])
            raise
        size = info.location.size + self._parts_bytes * is_stub
        chain = {"turn": link.turn, "on": link.serial} if link else {"turn": 0}
        place = info.location._replace(size=size, has_parts=is_stub, **chain)
        self.add(replace(info, location=place), frame, None if self.first_table() else first)
        keeper.busy.discard(stretch.name)
        self._last_cost = size
        if not link:
            self._first_cost, self._is_first_checked = size, True

    def _own(self, link: chains.Link | None) -> set[str]:
        """Return the stretch of the last frame, if the next does not go into it."""
        return {self._opened} - {link.base.location.name if link else ""}

    def _look_up(self, serial: int) -> FrameInfo | None:
        info = self.reader.with_dropped(serial, serial + 1)[0]
        return None if info.is_dropped else info

    def _link_in(self, name: str) -> chains.Link | None:
        """Return the place after the last frame in a stretch, or None if it has none."""
        frames = self.reader.listed.kept().items()
        own = [(at, one) for at, one in frames if one.may_move and one.location.name == name]
        return chains.Link((own[-1][1].location.turn or 0) + 1, *own[-1]) if own else None

    def _link(self, frame: NewFrame, is_lossy: bool) -> chains.Link | None:
        """Return the place for a new frame in a stretch that is there, or None to start one."""
        keep, group = self.quota.rules.keep, self.reader
        if group.serial_of(frame.info.label) is not None:
            return None
        serial, interval = group.total(), frame.keyframe_interval
        before = serial - 1
        # Frames that stay for good, and those that soon go, do not share a stretch.
        if keep and keep.every and serial % keep.every == 0:
            before = serial - keep.every
        elif keep and keep.every and before % keep.every == 0:
            return None
        link = chains.next_link(before, self._look_up, is_lossy, interval) if before >= 0 else None
        if link is None or link.base.location.level:
            return None
        if link.base.location.has_parts != stubs.is_stub(frame.snapshot.schema):
            return None
        if keep and before == serial - 1 and keep.every != 1 and link.turn >= (keep.last or 0) // 4:
            return None
        return link if self._may_grow(link) else None

    def _may_grow(self, link: chains.Link) -> bool:
        """Whether a stretch, with one more frame, can still be rewritten within the quota."""
        keeper, cost = self.archive, self._last_cost
        if keeper.max_size is None:
            return True
        size = (
            cost * link.turn if self._parts_bytes else keeper.stretch_at(link.base.location).size()
        )
        most = min(cleaning.STRETCH_SHARE * keeper.max_size, (keeper.free - cost) / cleaning.GROWTH)
        next_writes = cost + self._likely_frame(), self._likely_state()
        return size + cost <= most and not keeper.is_short_of_exact_stretches(*next_writes)

    def drop_unchosen(self) -> None:
        """Drop the frames that `keep` does not choose, and free their room."""
        keeper, keep = self.archive, self.quota.rules.keep
        if keep is None or not len(self.reader):
            return
        (run,) = keeper.runs(self)
        if keep.best and self._lacks_metric(run):
            return
        serials = list(run.frames)
        chosen = run.staying | {serials[at] for at in run.rules.spaced(serials)}
        if dropped := run.frames.keys() - chosen:
            self.drop(run, dropped)
            keeper.tell_of_dropping(run, "as `keep` asks")
            (run,) = keeper.runs(self)
        # A stretch with frames among the last is about to go whole.
        recent = set(list(run.frames)[-(keep.last or 1) :])
        for one in run.stretches:
            if one.is_wasteful and recent.isdisjoint(one.frames) and not one.is_fixed:
                keeper.take(cleaning.thin(run, [one], set()))

    def drop(self, run: Run, serials: set[int]) -> None:
        """Drop frames, and delete the stretches that have no others."""
        self.change({}, serials)
        self.archive.remove(one.name for one in run.stretches if one.frames.keys() <= serials)

    def _lacks_metric(self, run: Run) -> bool:
        """Whether no frame has the metric for `best`. Until one does, any of them may be wanted."""
        infos = list(run.frames.values())
        if any(run.rules.rankings(infos)[:1]):
            return False
        keep = run.rules.keep
        if (
            keep
            and not self._is_metric_missed
            and len(infos) > (keep.last or 1) + (keep.best or 0) + 1
        ):
            self._is_metric_missed, name = True, keep.metric or run.rules.monitor
            text.warn(
                f"{self._title}: `keep` asks for the best frames, but none has "
                f"{f'the metric {name!r}' if name else 'a metric such as val_loss'} yet, so "
                f"none is dropped for now. Metrics: {text.listing(metrics.columns(infos))}."
            )
        return True

    def prepare_for_the_next(self) -> None:
        """Make the room that the next frame is likely to need, so that it will not have to wait."""
        keeper, need = self.archive, self._need
        frame = self._likely_frame()
        state = need.state + frame if self._parts_bytes else self._likely_state()
        keeper.tidy_catalogue()
        keeper.make_room(max(state, frame), frame)
