"""A group's architectures, pickled classes and training configs, each stored once."""

import copy
import functools
import re
from typing import Any

from trajstore._base.types import Custom, Description, ModelPart, Training
from trajstore._formats import checked, frame_json
from trajstore._formats.frame_json import IDENTITY
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.index import Index
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Source

_ALL = 2**62


class ModelStore:
    def __init__(self, source: Source, index: Index, group: int, named: bool) -> None:
        self._source = self._pages = source
        self._index = index
        self._descriptions = f"descriptions/{group}"
        self._pickles = f"pickles/{group}"
        self._folder = f"trajstore/g{group}/keras" if named else "keras"
        self._description = functools.lru_cache(maxsize=8)(
            functools.partial(_read_description, source)
        )
        self._frozen = functools.lru_cache(maxsize=8)(functools.partial(_read_frozen, source))

    def with_pages_in(self, source: Source) -> "ModelStore":
        """Return a reader for frames in another file, whose descriptions are still in this one."""
        other = copy.copy(self)
        other._pages = source
        other._frozen = functools.lru_cache(maxsize=8)(functools.partial(_read_frozen, source))
        return other

    def write(self, commit: Commit, parts: tuple[ModelPart, ...], describe: bool) -> list[Any]:
        """Write what is new about the models, and return their entries for the frame's table."""
        # Plain members first: a page would open the frame's own member, and they would split it.
        configs = {}
        for part in parts:
            if describe and part.description and self._number(commit, part.description) is None:
                configs[part.description.fingerprint] = part.description
        first = len(commit.recent_rows(self._descriptions, _ALL))
        new = [self._describe(commit, one, first + i) for i, one in enumerate(configs.values())]
        trainings = [self._training(commit, part.training) for part in parts]
        for fingerprint, page in zip(configs, new, strict=True):
            row = {"fingerprint": fingerprint, "page": list(commit.page(Kind.DESCRIPTION, page))}
            commit.rows.append((self._descriptions, row))
        return [
            {
                "key": part.key,
                "description": part.description and self._number(commit, part.description),
                "fingerprint": part.description and part.description.fingerprint,
                "frozen": commit.shared_page(Kind.FROZEN, part.frozen) if part.frozen else None,
                "training": training and commit.shared_page(Kind.TRAINING, training),
            }
            for part, training in zip(parts, trainings, strict=True)
        ]

    def _number(self, commit: Commit, description: Description) -> int | None:
        known = [row.get("fingerprint") for row in commit.recent_rows(self._descriptions, _ALL)]
        return known.index(description.fingerprint) if description.fingerprint in known else None

    def _describe(self, commit: Commit, description: Description, number: int) -> dict[str, Any]:
        config = None
        if description.config is not None:
            name = f"vars/model.json/{number}" if number else "model.json"
            config = commit.member(f"{self._folder}/{name}", description.config.encode())
        return {
            "fingerprint": description.fingerprint,
            "config": config,
            "details": description.details,
            "customs": [self._custom(commit, custom) for custom in description.customs],
        }

    def _training(self, commit: Commit, training: Training | None) -> dict[str, Any] | None:
        if training is None:
            return None
        customs = [self._custom(commit, custom) for custom in training.customs]
        return {"details": training.details, "customs": customs}

    def _custom(self, commit: Commit, custom: Custom) -> dict[str, Any]:
        row: dict[str, Any] = {field: getattr(custom, field) for field in IDENTITY}
        known = commit.recent_rows(self._pickles, _ALL)
        for old in known:
            if all(old.get(field) == row[field] for field in IDENTITY):
                return old
        row["pickle"] = None
        if (pickled := custom.pickle()) is not None:
            row["member"] = re.sub(r"[^A-Za-z0-9_]", "_", custom.name)[:40]
            if any(old.get("member") == row["member"] for old in known):
                row["member"] += f"-{len(known)}"
            name = f"{self._folder}/vars/layer_class.pkl/{row['member']}"
            row["pickle"] = list(commit.member(name, pickled))
        commit.rows.append((self._pickles, row))
        return row

    def read(self, stored: Any, table: Ref) -> tuple[ModelPart, ...]:
        with checked.parsing(self._source, "table", table.offset):
            return tuple(self._read_part(checked.fields(part), table.offset) for part in stored)

    def frozen(self, stored: Any, table: Ref) -> list[tuple[str, Any]]:
        with checked.parsing(self._source, "table", table.offset):
            return [
                (checked.expect(part["key"], str), self._frozen_in(part, table.offset))
                for part in map(checked.fields, stored)
            ]

    def _frozen_in(self, part: dict[str, Any], before: int) -> dict[str, Any]:
        return dict(self._frozen(pages.ref(part["frozen"], before))) if part["frozen"] else {}

    def _read_part(self, part: dict[str, Any], before: int) -> ModelPart:
        frozen, training = self._frozen_in(part, before), None
        if part["training"]:
            where = pages.ref(part["training"], before)
            with pages.json_page(self._pages, where, Kind.TRAINING) as page:
                customs = _read_customs(self._pages, page, where)
                training = Training(frame_json.details(page["details"]), customs)
        return ModelPart(checked.expect(part["key"], str), self._find(part), frozen, training)

    def _find(self, part: dict[str, Any]) -> Description | None:
        rows = self._index.rows(self._descriptions)
        own = [row for row in rows if row["fingerprint"] == part["fingerprint"]]
        if part["description"] is not None and not own:
            raise ValueError("its model is not in the index")
        # Weights saved by themselves go with their own model if it was ever saved, else the last.
        rows = own or rows
        return self._of_row(rows[-1]) if rows else None

    def _of_row(self, row: Any) -> Description:
        return self._description(pages.ref(checked.fields(row)["page"], self._source.size()))

    def descriptions(self) -> list[Description]:
        with checked.parsing(self._source, "list of descriptions", None):
            return [self._of_row(row) for row in self._index.rows(self._descriptions)]


def _read_frozen(source: Source, where: Ref) -> dict[str, Any]:
    with pages.json_page(source, where, Kind.FROZEN) as page:
        return frame_json.frozen(page)


def _read_description(source: Source, where: Ref) -> Description:
    with pages.json_page(source, where, Kind.DESCRIPTION) as page:
        config = None
        if page["config"]:
            at = pages.ref(page["config"], where.offset)
            config = pages.read_bytes(source, at, "model's JSON").decode()
        return Description(
            checked.expect(page["fingerprint"], str),
            config,
            frame_json.details(page["details"]),
            _read_customs(source, page, where),
        )


def _read_customs(source: Source, page: dict[str, Any], where: Ref) -> tuple[Custom, ...]:
    customs = []
    for row in map(checked.fields, page["customs"]):
        at = pages.ref(row["pickle"], where.offset) if row["pickle"] else None
        identity: list[Any] = [checked.expect(row[field], str) for field in IDENTITY]
        customs.append(Custom(*identity, functools.partial(_read_pickle, source, at)))  # type: ignore[call-arg]
    return tuple(customs)


def _read_pickle(source: Source, where: Ref | None) -> bytes | None:
    return pages.read_bytes(source, where, "pickled class") if where else None
