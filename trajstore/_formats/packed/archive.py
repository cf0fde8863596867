"""A packed archive, opened for reading."""

import threading
from dataclasses import replace
from typing import NamedTuple

from trajstore._base import text
from trajstore._formats.base_models.finding import BaseFinder
from trajstore._formats.packed import group_list
from trajstore._formats.packed.frames.recent import Budget
from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.group import OtherFiles, PackedGroup
from trajstore._formats.packed.log import commits
from trajstore._formats.packed.log.index import GROUPS, STRETCHES, Index
from trajstore._formats.packed.user_files import UserFiles
from trajstore._formats.protocol import PACKED, ArchiveReader, Joiner
from trajstore._storage.protocol import Source


class Shared(NamedTuple):
    """What the readers of all groups of an archive use together."""

    base_finder: BaseFinder
    budget: Budget


class PackedArchive(ArchiveReader):
    def __init__(
        self,
        source: Source,
        shared: Shared,
        salvaged: Index | None = None,
        *,
        warn: bool = True,
        joiner: Joiner | None = None,
        others: OtherFiles | None = None,
    ) -> None:
        self.name, self._joiner, self._others = source.name, joiner, others
        self.source, self.features = source, replace(PACKED, segmented=source.features.segmented)
        self.log = salvaged.log if salvaged else commits.Log(source, commits.read_header(source))
        self.id = self.log.archive_id.hex()
        self.index = salvaged or Index(self.log)
        if not salvaged:
            self._load(warn)
        self.shared = shared
        self.tables = Tables(source, *shared)
        self.files = UserFiles(self.log, self.index)
        self._lock = threading.Lock()

    def _load(self, warn: bool) -> None:
        log, size = self.log, self.source.size()
        # Checking the last commits of what was uploaded whole would download them.
        log.last = log.last_commit(0 if self.source.features.grows else size)
        self.index.load(log.last)
        if not warn:
            return
        # Looking again rules out a writer that was just then finishing a commit.
        if (zeros := log.zeroed_from(size)) and log.zeroed_from(self.source.size()) == zeros:
            text.warn(
                f"{self.name}: {commits.about_zeros(zeros, size)}. If this is a copy, copy it "
                f"again; else 'trajstore recover {self.name} OUT.tar' saves what can be read."
            )
        elif log.may_hide_frames(size) and log.last_commit(log.last.end) == log.last:
            text.warn(
                f"{self.name}: the commit at byte {log.last.end} is damaged, or torn by a power "
                "cut. It and all after it are left out, but kept in the file; 'trajstore recover "
                f"{self.name} OUT.tar' saves those that can be read."
            )

    def size(self) -> int:
        return self.source.size()

    def group_names(self) -> list[str | None]:
        return group_list.names(self.index)

    def has_group(self, name: str | None) -> bool:
        return group_list.find(self.index, name).number is not None

    def group(self, name: str | None) -> PackedGroup:
        return PackedGroup(name, self.index, self.tables, self._joiner, self._others)

    def _model_paths(self) -> dict[str, str | None]:
        """Return each group's model JSON, by the path at which keras_gtar's users look for it."""
        groups = {name: self.group(name).descriptions() for name in self.group_names()}
        return {
            f"{'' if name is None else name + '/'}keras/model.json": found[-1].config
            for name, found in groups.items()
            if found
        }

    def record_paths(self, *, own: bool) -> list[str]:
        return self.files.paths() + (list(self._model_paths()) if own else [])

    def read_record(self, path: str) -> bytes | None:
        if path.endswith("keras/model.json") and (config := self._model_paths().get(path)):
            return config.encode()
        return self.files.read(path)

    def is_at(self, path: str) -> bool:
        return self.source.is_at(path)

    def reopen(self) -> "PackedArchive":
        joiner = self._joiner and self._joiner.reopen()
        shared = self.shared._replace(base_finder=self.shared.base_finder.reopen())
        return PackedArchive(self.source, shared, warn=False, joiner=joiner)

    def refresh(self) -> bool:
        with self._lock:
            known = self.log.last
            self.source.update()
            # A writer whose disk filled takes back a commit that we may have seen.
            if self.log.trailer_at(known.offset) != known:
                return False
            groups, last = self.index.count(GROUPS), self.log.last_commit(trusted=known.end)
            if not self.index.load(last, known):
                return False
            self.log.last = last
            return groups == self.index.count(GROUPS) and not self.index.count(STRETCHES)

    def close(self) -> None:
        self.source.close()
        self.tables.base_finder.close()
        if self._joiner:
            self._joiner.close()
