"""The layout's member names."""

import re
from collections.abc import Collection

Place = tuple[int, int]  # the layer's number, and the weight's in that layer

MODEL = "keras/model.json"
CLASSES = "keras/layer_classes.pkl"
ONE_CLASS = "keras/vars/layer_class.pkl/"
# What keras_gtar has no place for goes into records of our own, which it ignores.
MARKER = "trajstore/classic.txt"
NAMES = "keras/trajstore/tensors.json"
DESCRIPTION = "keras/trajstore/model.json"
NOTES = "keras/trajstore/notes.json"
TYPES = {"float32": "f32", "float64": "f64"}

_OWN = re.compile(
    r"(?:(?P<group>.+?)/)??keras/(?:model\.json|layer_classes\.pkl|vars/layer_class\.pkl/.+"
    r"|trajstore/.+|layer/(?P<layer>[0-9]{1,9})/weight/(?P<weight>[0-9]{1,9})/"
    r"(?:shape\.u32\.uni|frames/(?P<label>.+)/weight\.(?P<type>f32|f64)\.uni))",
    re.DOTALL,
)
_OUR_RECORD = re.compile(
    r"trajstore/(classic\.txt|metadata\.json|metadata/([0-9a-f]{16}|shared)\.json|attachments/_.*"
    r"|fits/(setup|outcome)-[0-9a-f]+\.json)"
)


def parse(name: str) -> re.Match[str] | None:
    """Match a member's name against the layout; None if the member is not the layout's own."""
    return _OWN.fullmatch(name)


def written_by_us(names: Collection[str]) -> list[str]:
    """Pick the layout's members and trajstore's records; none if the files are no archive."""
    own = [name for name in names if parse(name) or _OUR_RECORD.fullmatch(name)]
    # Any Keras project may have a keras/model.json.
    return own if any(not name.endswith(MODEL) for name in own) else []


def weight(place: Place, label: str, dtype: str) -> str:
    return f"keras/layer/{place[0]}/weight/{place[1]}/frames/{label}/weight.{TYPES[dtype]}.uni"


def shape(place: Place) -> str:
    return f"keras/layer/{place[0]}/weight/{place[1]}/shape.u32.uni"


def frame_notes(label: str) -> str:
    return f"keras/trajstore/frames/{label}/frame.json"


def label_order(label: str) -> tuple[int, bytes]:
    """Return a sort key for gtar's order of labels, in which "10" follows "9"."""
    return len(label), label.encode("utf-8", "surrogateescape")
