"""The table that lists a base model's tensors, so that frames can stand on them as on a frame's."""

import contextlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import xxhash

from trajstore._base import moments, nesting, on_disk
from trajstore._base.base_models import BaseChoice
from trajstore._base.keys import escape, join
from trajstore._base.types import WEIGHT, Schema, TensorSpec
from trajstore._formats import checked, frame_json
from trajstore._formats.base_models import finding, matching
from trajstore._formats.codec import survey
from trajstore._formats.codec.kinds import CHUNK_BYTES
from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.tables import BASE_MODEL, BASE_MODELS, Table, Tables
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.appender import NOTE_MEMBER, Appender
from trajstore._formats.packed.log.index import Index
from trajstore._formats.packed.log.pages import Kind
from trajstore.errors import BaseModelError, DamageError


@dataclass(frozen=True)
class BaseTable:
    """A base's table, and what in it the weights of one schema may use."""

    choice: BaseChoice
    schema: Schema
    table: Table
    starts: dict[str, int]  # by a weight's name, the slot of the tensor that it began as
    unnamed: set[str]  # the other weights that may equal one of the rest
    by_digest: dict[int, int]  # the slots of that rest


def prepare(
    choice: BaseChoice, schema: Schema, known: Tables, index: Index, appender: Appender
) -> BaseTable:
    """Read what a schema's weights may use of a base, and store its table unless it is there."""
    frozen = nesting.frozen_keys(schema.tree)
    weights = [
        spec
        for spec in schema.tensors
        if spec.role == WEIGHT and spec.alias_of is None
        if spec.key in frozen or not choice.only_frozen
    ]
    names = matching.by_name(weights, choice.tensors)
    named = {one.name: (names[one.name], one.dtype) for one in weights if one.name in names}
    others = matching.by_shape(weights, choice.tensors, names)
    slots = {pair: slot for slot, pair in enumerate(sorted({*named.values(), *others}))}
    keys = [(join(escape(name), dtype), dtype, choice.tensors[name].shape) for name, dtype in slots]
    listed = Schema(tuple(TensorSpec(key, key, dtype, shape) for key, dtype, shape in keys))
    try:
        records, measured = _survey(choice, list(slots))
    except finding.UNREADABLE as error:
        raise BaseModelError(f"its base, {choice.name}, cannot be read: {error}") from None
    table = _equal_table(choice, listed, records, known, index)
    if table is None:
        with appender.commit(NOTE_MEMBER) as commit:
            name = {field: one for field, one in asdict(choice.name).items() if one is not None}
            head: dict[str, Any] = {BASE_MODEL: name, "only_frozen": choice.only_frozen}
            head["schema"] = commit.page(Kind.SCHEMA, frame_json.schema_json(listed))
            head |= {"since_keyframe": 0, "bases": [], "measured": 0}
            page = tables.pack_table(head, records, np.zeros(0, tables.CHUNK), measured)
            commit.rows.append((BASE_MODELS, {"table": list(where := commit.add(page))}))
        table = known.table(where)
    return BaseTable(
        choice,
        schema,
        table,
        {name: slots[pair] for name, pair in named.items()},
        {one.name for one in weights} - named.keys(),
        {int(records["digest"][slots[pair]]): slots[pair] for pair in others},
    )


def _survey(choice: BaseChoice, wanted: list[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
    records = np.zeros(len(wanted), tables.RECORD)
    records["codec"], records["chunk_bytes"] = tables.IN_BASE, CHUNK_BYTES
    measured = np.zeros((len(wanted), len(moments.Moments._fields)), "<f8")
    for slot, (name, dtype) in enumerate(wanted):
        tensor, digest, figures = on_disk.cast(choice.tensors[name], dtype), xxhash.xxh3_64(), []
        for piece in on_disk.pieces(tensor, 4 * CHUNK_BYTES):
            digest.update(piece.view(np.uint8).data)
            figures.append(survey.measure(dtype, piece))
        records["size"][slot], records["digest"][slot] = tensor.nbytes, digest.intdigest()
        measured[slot] = moments.merge(figures)
    return records, measured


def _equal_table(
    choice: BaseChoice, schema: Schema, records: np.ndarray, known: Tables, index: Index
) -> Table | None:
    with contextlib.suppress(DamageError), checked.parsing(known.source, "index row", None):
        for row in reversed(index.last(BASE_MODELS, 64)):
            table = known.table(pages.ref(row["table"], known.source.size()))
            own = table.base_name, table.head.get("only_frozen"), known.schema(table)
            is_alike = own == (choice.name, choice.only_frozen, schema)
            if is_alike and np.array_equal(table.records, records):
                return table
    return None
