"""The writer of an archive that lies in stretches. It makes room before each write needs it."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from trajstore._base import sizes, text
from trajstore._base.fields import GroupKey
from trajstore._base.types import FrameInfo
from trajstore._formats import opening
from trajstore._formats.sharded import places as part_places
from trajstore._formats.stretches.stretch_writer import SPARED
from trajstore._formats.stretches.writing import StretchedGroupWriter, StretchedWriter
from trajstore._history import needed
from trajstore._history.history import title_of
from trajstore._history.quota import cleaning, inventory, usage
from trajstore._history.quota.cleaning import Step
from trajstore._history.quota.inventory import Run
from trajstore._history.quota.needs import Need
from trajstore._history.quota.rewriting import Bases, Rewrite
from trajstore._history.quota.rules import Quota
from trajstore._history.state_files import names
from trajstore._storage.location import Location
from trajstore._storage.metering import Meter, OverQuotaError
from trajstore._storage.protocol import Appendable
from trajstore.errors import BaseModelError, DamageError, StorageError

# The catalogue is written anew once it wastes this share of the quota, or at most so many bytes.
_WASTE_SHARE, _MOST_WASTE = 1 / 100, 1 << 20


class Keeper(StretchedWriter):
    def __init__(self, file: Appendable, location: Location, quota: Quota, is_new: bool) -> None:
        self.max_size, self.max_tolerance = quota.max_size, quota.max_tolerance
        self.interval: int | None = None
        self.busy: set[str] = set()  # stretches whose parts the ranks are writing
        self._quota, self.spared = quota, quota.exact
        self._location = location
        self._others: dict[tuple[str | None, GroupKey], StretchedGroupWriter] = {}
        self._bases: Bases = {}
        self._unreadable: set[str] = set()
        self._told: set[tuple[GroupKey, str]] = set()
        self._has_strays, self._is_new = True, is_new and not quota.is_quiet
        self._working_room = 0
        self._is_shrinking = False
        # Beside a new archive there may still be the files of the one that it replaces.
        is_measured = quota.max_size and not is_new
        meter = Meter(quota.max_size, usage.of_all_files(location) if is_measured else 0)
        shared, parts = opening.shared_by(location), opening.parts_of(location)
        super().__init__(file, location, shared, parts, meter)

    def join(self, quota: Quota) -> None:
        """Heed one more writer's quota. Of several, the strictest holds."""
        if quota.max_size:
            if self.max_size is None:
                self.max_size, self.max_tolerance = quota.max_size, quota.max_tolerance
            self.max_size = self.meter.limit = min(self.max_size, quota.max_size)
            self.max_tolerance = min(self.max_tolerance, quota.max_tolerance)
            self.measure()

    @property
    def free(self) -> float:
        return math.inf if self.max_size is None else self.max_size - SPARED - self.meter.used

    def measure(self) -> None:
        if self.max_size:
            self.meter.used = usage.of_all_files(self._location) + self._quota.elsewhere

    def runs(self, only: StretchedGroupWriter | None = None) -> list[Run]:
        """Take stock of all groups, or of one."""
        archive, known = self.reader, self._others
        keys = [(name, archive.catalogue.group(name).key) for name in archive.group_names()]
        self._others = {key: known.get(key) or self.group(key[0]) for key in keys}
        writers = list(self._others.values())
        parents = needed.branch_parents(one.reader for one in writers) | self.spared
        keeps_first = bool(self.max_size and self.max_tolerance)
        chosen = [only] if only else writers
        runs = inventory.take(chosen, self.sizes(), self._with_state(), parents, keeps_first)
        for run in runs if self._quota.is_quiet else ():  # `prune` is told anew how far to go
            run.rules = replace(run.rules, max_tolerance=None)
        return runs

    def count_states(self, group: GroupKey) -> int:
        return sum(one.is_of(group) for one in self._state_files())

    def _state_files(self) -> list[names.StateFile]:
        location, mark = self._location, names.archive_mark(self.reader.id)
        found = (
            names.named_after(location)
            if location.is_url
            else names.with_id(location, self.reader.id)
        )
        return [one for one in found if one.is_finished and one.archive_mark == mark]

    def _with_state(self) -> set[str]:
        return {one.frame_id for one in self._state_files()}

    def finish_earlier_cleaning(self) -> None:
        """Delete the files that a killed writer, or a group that was started anew, has left."""
        if not self._has_strays:
            return
        with contextlib.suppress(DamageError):
            runs, spared = self.runs(), set(self.busy)
            # A frame that a kill has lost is made again from its state, and its parts.
            if self._with_state() - {info.id for run in runs for info in run.frames.values()}:
                spared |= part_places.sizes_by_stretch(self._location, self.reader.id).keys()
            self.remove_strays({one.name for run in runs for one in run.stretches}, spared)
        self._has_strays = False
        if self._is_new and (left := self.folder.of_other_archives()):
            self._is_new = False
            text.warn(
                f"{self._location}: {text.listing(left)} holds the frames of an archive that had "
                "this name before. Move it to that archive, or delete it if that is gone."
            )
        self.measure()

    def restart_group(self, name: str | None) -> None:
        super().restart_group(name)
        self._others, self._has_strays = {}, True
        self.finish_earlier_cleaning()

    def unlock(self) -> None:
        self._others = {}  # they point back here, and the cycle would keep files open
        super().unlock()

    def within_quota(
        self,
        write: Callable[[], object],
        likely: int,
        most: int,
        need: Need,
        *,
        is_passing: bool = False,
    ) -> None:
        """Do a write that likely takes so many bytes, making room for it as far as it needs any.

        `need` is what the run takes if all goes worst, for the error that says how much would do.
        A write `is_passing` if as much is deleted right after it.
        """
        self.finish_earlier_cleaning()
        wanted = likely
        self.make_room(wanted, 0 if is_passing else wanted)
        while True:
            try:
                write()
                return
            except OverQuotaError:
                self.measure()
                had, most_free = self.free, self._most_free(self.runs())
                # Where it is unlikely to fit even then, nothing is given up for it.
                wanted = int(min(max(wanted, had) * 1.25 + SPARED, most, most_free))
                if wanted >= max(likely, had + 1):
                    self.make_room(wanted)
                if self.free <= had:
                    raise self.too_small(need) from None

    def require_room(self, size: int, need: Need) -> None:
        """Make room for bytes that other processes will write, and count them."""
        self.finish_earlier_cleaning()
        self.make_room(size)
        if self.free < size:
            raise self.too_small(need)
        self.meter.used += size

    def can_ever_fit(self, size: int) -> bool:
        if self.free < size:
            self.measure()
        return self.free >= size or self._most_free(self.runs()) >= size

    def _most_free(self, runs: Iterable[Run]) -> float:
        return self.free + sum(one.size - one.least_size for run in runs for one in run.stretches)

    def enough_for(self, need: Need) -> int:
        """Return a quota that holds what must stay, even if none of it can be compressed."""
        runs, states = self.runs(), self._state_files()
        lasting = usage.of_all_files(self._location) - sum(run.size for run in runs)
        if need.state:  # they will be replaced
            lasting -= sum(usage.of_file(one.location) for one in states if one.is_of(need.group))
        frames = 0
        for run in runs:
            if run.writer.reader.key == need.group:
                frames = sum(run.frames[serial].may_move for serial in run.staying)
            else:
                lasting += sum(one.least_size for one in run.stretches)
        return int(1.03 * (max(lasting, 0) + need.bytes_with(frames))) + 3 * SPARED

    def too_small(self, need: Need) -> StorageError:
        enough = max(self.enough_for(need), int(1.05 * (self.max_size or 0)))
        groups = (run.writer.reader for run in self.runs())
        others = [one.name for one in groups if one.key != need.group]
        way = (
            f" The groups {text.listing(others)} keep such frames too. To leave some out, copy the "
            "others with 'trajstore convert --group', or give each run an archive of its own."
        )
        return StorageError(
            f"{self._location}: what must stay does not fit in `max_size`, "
            f"{text.size(self.max_size or 0)}. That is {need.in_words()}. Raise it to at least "
            f"{sizes.rounded_up(enough)}; all that was stored is still there." + way * bool(others)
        )

    def make_room(
        self, size: int, lasting: int | None = 0, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        """Fade and drop frames until so many bytes are free, unless even that would not do.

        Once the `lasting` bytes among them are written, there is still room to make more, unless
        that is None. `advance` is told of the bytes that each step frees.
        """
        # No stretch of several frames is much larger than its share, nor one of a single frame.
        if self.max_size is None or self.free >= 1.5 * (
            size + cleaning.STRETCH_SHARE * self.max_size
        ):
            return
        self.measure()
        failed: set[object] = set()
        while True:
            runs = self.runs()
            self._working_room = cleaning.working_room(runs, self.max_tolerance)
            if (
                self.free >= max(size, 0 if lasting is None else lasting + self._working_room)
                or self._most_free(runs) < size
            ):
                return
            every = cleaning.steps(
                runs, self.max_size, self.max_tolerance, math.inf if self.free < 0 else self.free
            )
            # To have room to work in is no reason to empty a stretch for lack of it.
            usable = (one for one in every if self.free < size or not one.is_last_resort)
            if not (step := next((one for one in usable if one.name not in failed), None)):
                return
            used = self.meter.used
            if not self.take(step):
                failed.add(step.name)
            advance(max(used - self.meter.used, 0))

    def is_short_of_exact_stretches(self, frames: int, state: int) -> bool:
        """Whether the next writes will call for room that no older exact stretch can give."""
        if self.max_size is None or self.free >= max(
            frames + self._working_room, frames // 2 + state
        ):
            return False
        older = cleaning.to_fade(self.runs(), self.max_tolerance)
        return not any(not one.level and max(one.run.frames) not in one.frames for one in older)

    def take(self, step: Step) -> bool:
        """Carry out a step, and return whether it could be."""
        names = {one.name for one in step.stretches}
        if not names.isdisjoint(self.busy | self._unreadable):
            return False
        most_bytes = cleaning.STRETCH_SHARE * self.max_size if self.max_size else math.inf
        # An archive that is over its quota when it is opened must grow a little before it shrinks.
        if self.max_size and (self.meter.used > self.max_size or self._is_shrinking):
            self._is_shrinking = self.free < self._working_room
            self.meter.limit = (
                self.meter.used + sum(one.size for one in step.stretches) * 2 + 2 * SPARED
            )
        try:
            step.do(Rewrite(step.run, self.interval, most_bytes, self._bases))
        except OverQuotaError:
            return False
        except (DamageError, BaseModelError) as error:
            self._unreadable |= names
            text.warn(f"leaving some frames as they are, since they cannot be read: {error}")
            return False
        finally:
            self.meter.limit = self.max_size
            step.run.writer.reader.listed.let_go_of_files()
            self.measure()
        if step.drops:
            self.tell_of_dropping(step.run)
        else:
            self._tell_of_fading(step.run)
        return True

    def _tell_of_fading(self, run: Run) -> None:
        def faded(infos: Iterable[FrameInfo]) -> list[FrameInfo]:
            return [one for one in infos if one.may_move and one.location.level and one.tolerance]

        now = () if faded(run.frames.values()) else faded(run.writer.reader.listed.kept().values())
        if now:
            self._tell_once(
                run,
                "fading",
                f"to stay within {text.size(self.max_size or 0)}, older frames are now stored less "
                f"exactly, starting with {now[0].label!r}. The latest and the best are spared.",
            )

    def tell_of_dropping(self, run: Run, why: str = "") -> None:
        """Say that frames are dropped, unless some had been when the `run` was looked at."""
        if max(run.frames) == len(run.frames) - 1:
            why = why or f"to stay within {text.size(self.max_size or 0)}"
            self._tell_once(
                run, "dropping", f"older frames are now dropped, {why}. Their metrics stay."
            )

    def _tell_once(self, run: Run, what: str, message: str) -> None:
        group = run.writer.reader
        if not self._quota.is_quiet and (group.key, what) not in self._told:
            self._told.add((group.key, what))
            text.tell(f"{title_of(self._location.name, group.name)}: {message}")

    def tidy_catalogue(self) -> None:
        waste = min(_WASTE_SHARE * (self.max_size or math.inf), _MOST_WASTE)
        if self.is_wasteful(int(waste)):
            self.make_room(self.compact_size + SPARED)
            with contextlib.suppress(OverQuotaError):  # the next frame makes more room
                self.compact()
            self.measure()
