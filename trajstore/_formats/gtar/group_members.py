"""One group's members, and which frames they make up."""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from trajstore._base import limits
from trajstore._base.types import BY_LAYER, Schema, TensorSpec, layer_key
from trajstore._formats import checked, frame_json, keras_files
from trajstore._formats.gtar import paths
from trajstore._formats.gtar.paths import Place
from trajstore._formats.gtar.store import Store

_DTYPES = {short: dtype for dtype, short in paths.TYPES.items()}


class GroupMembers:
    def __init__(self, store: Store, group: str | None) -> None:
        self.store = store
        self.group = group
        self.prefix = "" if group is None else f"{group}/"
        self.schema = Schema(())
        self.places: list[list[Place]] = []  # for each slot; a shared weight has several
        self.labels: list[str] = []
        self.last_written: dict[str, int] = {}
        self.broken: list[str] = []
        self.scan()

    def read(self, name: str, before: float = math.inf) -> bytes | None:
        return self.store.read(self.prefix + name, before)

    def json(self, name: str) -> dict[str, Any]:
        data = self.read(name)
        with self.parsing(name):
            return checked.fields(json.loads(data)) if data else {}

    def parsing(self, name: str) -> Any:
        return checked.parsing(self.store, repr(self.prefix + name), None)

    def scan(self) -> None:
        frames: dict[str, dict[Place, tuple[str, int, int]]] = defaultdict(dict)
        for name, versions in self.store.versions().items():
            found = paths.parse(name)
            if found and found["group"] == self.group and found["label"]:
                place, (number, item) = (int(found["layer"]), int(found["weight"])), versions[-1]
                if number > frames[found["label"]].get(place, ("", -1, 0))[1]:
                    frames[found["label"]][place] = (_DTYPES[found["type"]], number, item.size)
        if not frames:
            return
        newest = max(frames.values(), key=lambda one: (len(one), max(v[1] for v in one.values())))
        shapes = {place: self._shape(place) for place in sorted(newest)}
        tensors = {p: (newest[p][0], shape) for p, shape in shapes.items() if shape is not None}
        with self.parsing(paths.NAMES):
            checked.natural(len(tensors), limits.TENSORS)
            self._name_tensors(tensors)
        wanted = {
            place: (spec.dtype, spec.nbytes)
            for spec, places in zip(self.schema.tensors, self.places, strict=True)
            for place in places
        }
        whole = {
            label: frame[max(wanted)][1]
            for label, frame in frames.items()
            if wanted and {place: (one[0], one[2]) for place, one in frame.items()} == wanted
        }
        self.labels, self.last_written = sorted(whole, key=paths.label_order), whole
        # One frame that is short of members is what a killed writer leaves; it is simply absent.
        broken = sorted(frames.keys() - whole.keys(), key=paths.label_order)
        if len(broken) > 1 or (broken and len(frames[broken[0]]) >= len(wanted) > 0):
            self.broken = broken

    def _shape(self, place: Place) -> tuple[int, ...] | None:
        data = self.read(paths.shape(place))
        with self.parsing(paths.shape(place)):
            checked.natural(len(data or b""), 4 * limits.RANK)
            return None if data is None else tuple(np.frombuffer(data, "<u4").tolist())

    def _name_tensors(self, tensors: dict[Place, tuple[str, tuple[int, ...]]]) -> None:
        if ours := self.json(paths.NAMES):
            schema = frame_json.parse_schema(ours)
            places = [[(i, j) for i, j in several] for several in ours["places"]]
            stated = {
                place: (spec.dtype, spec.shape)
                for spec, several in zip(schema.tensors, places, strict=True)
                for place in several
            }
            # Unless keras_gtar has since put another model here; a torn first frame has fewer.
            if tensors.items() <= stated.items():
                self.schema, self.places = schema, places
                return
        names = keras_files.weight_names(self.read(paths.MODEL), list(tensors))
        specs = (TensorSpec(layer_key(*at), names[at], *tensors[at]) for at in tensors)
        self.schema, self.places = Schema(tuple(specs), BY_LAYER), [[place] for place in tensors]

    def written_before(self, label: str) -> float:
        """Return the number of the last member that may count towards a frame.

        A frame is as it was when its last weight was written; later members are a torn rewrite.
        """
        ordered = self.store.kind in (".zip", ".tar")
        return self.last_written.get(label, math.inf) if ordered else math.inf
