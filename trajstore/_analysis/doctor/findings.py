"""What the doctor reports."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from trajstore._analysis import selection
from trajstore._base import optional, text
from trajstore._history.stored import StoredFrame


@dataclass(frozen=True)
class Finding:
    """One sign that training went wrong.

    Attributes:
        kind: What was seen, such as "non-finite", "exploding" or "loss spike".
        frame: The label of the frame where it begins.
        index: That frame's position.
        tensor: The name of the tensor that is at fault, or None if that cannot be told.
        message: A sentence that describes it.

    Example:
        for finding in run.doctor():
            print(finding.kind, finding.frame, finding.message)
    """

    kind: str
    frame: str
    index: int
    tensor: str | None
    message: str

    def __str__(self) -> str:
        tensor = "" if self.tensor is None else f", {self.tensor!r}"
        return text.printable(f"frame {self.frame!r}{tensor}: {self.kind}: {self.message}")


def finding(kind: str, frame: StoredFrame, tensor: str | None, message: str) -> Finding:
    return Finding(kind, frame.label, frame.index, tensor, message)


def and_others(count: int, noun: str = "tensor") -> str:
    """Return the sentence that says how many more of `count` are like the one named."""
    return f" Likewise {text.plural(count - 1, f'other {noun}')}." if count > 1 else ""


class Diagnosis(Sequence[Finding]):
    """The result of `doctor`: a sequence of `Finding`, earliest first. A healthy run has none.

    Attributes:
        losses: An array with each frame's loss. For a frame within an epoch, it is the loss of only
            the batches since the previous frame.

    Example:
        if diagnosis := run.doctor():
            print("The trouble starts at frame", diagnosis[0].frame)
    """

    def __init__(self, title: str, findings: list[Finding], losses: np.ndarray) -> None:
        self._title, self._findings, self.losses = title, findings, losses

    def __getitem__(self, which: Any) -> Any:
        return self._findings[which]

    def __len__(self) -> int:
        return len(self._findings)

    def to_pandas(self) -> Any:
        """Return a pandas DataFrame with a row for each finding."""
        columns = [one.name for one in fields(Finding)]
        pandas = optional.load("pandas", "to_pandas")
        table = pandas.DataFrame(map(asdict, self._findings), columns=columns)
        return table.assign(frame=selection.in_order([one.frame for one in self._findings]))

    @property
    def _summary(self) -> str:
        found = text.plural(len(self), "finding") if self else "nothing wrong found"
        return f"{self._title}: {text.plural(len(self.losses), 'frame')}, {found}."

    def __repr__(self) -> str:
        return "\n".join([*map(str, self._findings), text.printable(self._summary)])

    def _repr_html_(self) -> str:
        rows = ([one.frame, one.tensor or "", one.kind, one.message] for one in self._findings)
        return text.html_table(self._summary, ("frame", "tensor", "kind", "") if self else (), rows)
