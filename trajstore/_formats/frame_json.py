"""The JSON that both formats store alike: a frame's row, its schema, and its models' details."""

from typing import Any

from trajstore._base import limits
from trajstore._base.fields import Counts, FrameFields, Parent
from trajstore._base.types import ROLES, WEIGHT, FrameInfo, Schema, TensorSpec
from trajstore._formats import checked

IDENTITY = ("name", "module", "qualname", "code", "python")  # of a `Custom`
_FIELDS: dict[str, Any] = dict.fromkeys(("fit", "resumable", "epoch", "step"), int)
_FIELDS |= dict.fromkeys(("counts", "parent", "source"), dict)
_FIELDS |= {"samples": int | float, "run": str, "config": str, "stopped_early": bool, "exact": bool}


def info_row(info: FrameInfo) -> dict[str, Any]:
    row: dict[str, Any] = {"id": info.id, "label": info.label, "time": info.time}
    if info.metrics:
        row["metrics"] = dict(info.metrics)
    if fields := _fields_json(info.fields):
        row["fields"] = fields
    return row


def parse_info(stored: Any, location: Any) -> FrameInfo:
    row = checked.fields(stored)
    return FrameInfo(
        checked.expect(row["id"], str),
        checked.expect(row["label"], str),
        None if row["time"] is None else float(row["time"]),
        {name: float(value) for name, value in row.get("metrics", {}).items()},
        _parse_fields(checked.json_value(checked.expect(row.get("fields", {}), dict))),
        tuple(map(int, row["digests"])),
        float(row["tolerance"]) if "tolerance" in row else None,
        bool(row.get("state")),
        location,
    )


def _fields_json(fields: FrameFields) -> dict[str, Any]:
    stored = {name: value for name in _FIELDS if (value := getattr(fields, name)) is not None}
    if fields.counts:
        stored["counts"] = {name: n for name, n in fields.counts._asdict().items() if n}
    if parent := fields.parent:
        stored["parent"] = {"id": parent.id, "label": parent.label}
        stored["parent"] |= {"group": parent.group} if parent.is_branch else {}
    return {**fields.unknown, **stored}


def _parse_fields(stored: dict[str, Any]) -> FrameFields:
    """Parse a frame's stored fields. A field of the wrong type counts as absent."""
    known = {k: v for k, v in stored.items() if isinstance(v, _FIELDS.get(k, ()))}
    if "counts" in known:
        known["counts"] = parse_counts(known["counts"])
    if (parent := known.get("parent")) is not None:
        in_group = isinstance(group := parent.get("group", 0), str | None)
        ids = str(parent.get("id")), str(parent.get("label"))
        known["parent"] = Parent(*ids, in_group, group if in_group else None)
    return FrameFields(**known, unknown={k: v for k, v in stored.items() if k not in _FIELDS})


def parse_counts(stored: dict[str, Any]) -> Counts:
    return Counts(*(n if isinstance(n := stored.get(name), int) else 0 for name in Counts._fields))


def schema_json(schema: Schema) -> dict[str, Any]:
    tensors = []
    for spec in schema.tensors:
        stored: dict[str, Any] = {"key": spec.key, "dtype": spec.dtype, "shape": spec.shape}
        if spec.name != spec.key:
            stored["name"] = spec.name
        if spec.role != WEIGHT:
            stored["role"] = spec.role
        if spec.alias_of is not None:
            stored["alias_of"] = spec.alias_of
        if spec.original is not None:
            stored["original"] = spec.original
        tensors.append(stored)
    return {"tensors": tensors, "tree": schema.tree}


def parse_schema(page: dict[str, Any]) -> Schema:
    specs: list[TensorSpec] = []
    checked.natural(len(page["tensors"]), limits.TENSORS)
    for stored in map(checked.fields, page["tensors"]):
        checked.natural(len(stored["shape"]), limits.RANK)
        spec = TensorSpec(
            checked.expect(stored["key"], str),
            checked.expect(stored.get("name", stored["key"]), str),
            checked.expect(stored["dtype"], str),
            tuple(map(checked.natural, stored["shape"])),
            checked.expect(stored.get("role", WEIGHT), str),
            stored.get("alias_of"),
            checked.expect(stored["original"], str) if "original" in stored else None,
        )
        if spec.alias_of is not None:
            tied = specs[checked.natural(spec.alias_of)]
            if (tied.dtype, tied.shape, tied.alias_of) != (spec.dtype, spec.shape, None):
                raise ValueError(f"{spec.name!r} is tied to a tensor that is not like it")
        specs.append(spec)
    known = [(spec.role, spec.name) for spec in specs if spec.role in ROLES]
    if len(set(known)) != len(known):
        raise ValueError("two tensors have one name")
    return Schema(tuple(specs), checked.json_value(page.get("tree")))


def details(stored: Any) -> dict[str, Any]:
    """Check and return the stored details of a model's description or training config.

    Only the parts that trajstore itself walks are checked.
    """
    found = checked.json_value(checked.expect(stored, dict))
    _texts(checked.expect(found.get("tied", {}), dict).values())
    for layer in checked.expect(found.get("layers", []), list):
        _texts([layer["path"], layer["policy"]])
        _texts(layer.get(field, "") for field in ("name", "key", "same_as", "equation"))
        for size in checked.expect(layer.get("kernel_shape", []), list):
            checked.expect(size, int)
        if "lora" in layer:
            checked.expect(layer["lora"]["rank"], int)
            checked.expect(layer["lora"]["alpha"], float)
    _texts(checked.expect(found.get("parts", {}), dict).values())
    for keys in checked.expect(found.get("by_layer", []), list):
        _texts(keys)
    return found


def frozen(stored: Any) -> dict[str, Any]:
    for kind in ("layers", "variables"):
        _texts(stored.get(kind, ()))
    return dict(stored)


def _texts(values: Any) -> None:
    for value in values:
        checked.expect(value, str)
