"""What the doctor reports."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from trajstore._base import optional, text
from trajstore._history.stored import StoredFrame


@dataclass(frozen=True)
class Finding:
    kind: str
    frame: str  # the label of the frame where it begins
    index: int  # that frame's position
    tensor: str | None  # the one that shows it best; None only if the frame has none
    message: str

    def __str__(self) -> str:
        tensor = "" if self.tensor is None else f", {self.tensor!r}"
        return text.printable(f"frame {self.frame!r}{tensor}: {self.kind}: {self.message}")


def finding(kind: str, frame: StoredFrame, tensor: str | None, message: str) -> Finding:
    return Finding(kind, frame.label, frame.index, tensor, message)


def and_others(count: int, noun: str = "tensor") -> str:
    """The end of a message about the first of `count`."""
    return f" Likewise {text.plural(count - 1, f'other {noun}')}." if count > 1 else ""


class Diagnosis(Sequence[Finding]):
    """The findings, earliest first; empty for a healthy run.

    `losses` has each frame's loss: for frames within an epoch, that of their own batches alone.
    """

    def __init__(self, title: str, findings: list[Finding], losses: np.ndarray) -> None:
        self._title, self._findings, self.losses = title, findings, losses

    def __getitem__(self, which: Any) -> Any:
        return self._findings[which]

    def __len__(self) -> int:
        return len(self._findings)

    def to_pandas(self) -> Any:
        columns = [one.name for one in fields(Finding)]
        pandas = optional.load("pandas", "to_pandas")
        return pandas.DataFrame(map(asdict, self._findings), columns=columns)

    @property
    def _summary(self) -> str:
        found = text.plural(len(self), "finding") if self else "nothing wrong found"
        return f"{self._title}: {text.plural(len(self.losses), 'frame')}, {found}."

    def __repr__(self) -> str:
        return "\n".join([*map(str, self._findings), text.printable(self._summary)])

    def _repr_html_(self) -> str:
        rows = ([one.frame, one.tensor or "", one.kind, one.message] for one in self._findings)
        return text.html_table(self._summary, ("frame", "tensor", "kind", "") if self else (), rows)
