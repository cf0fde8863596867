"""The path of training on its principal components, in bounded memory.

The weights are read a block at a time across all frames, and only inner products are kept. Of a
long run, those are the products with some evenly spaced frames, the landmarks: every frame is
projected on their span, in which the components are then found exactly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trajstore._analysis import selection
from trajstore._analysis.frame_list import FrameList
from trajstore._analysis.selection import Span
from trajstore._base import dtypes, moments, optional, text
from trajstore._base.progress import Steps
from trajstore._base.types import TensorSpec
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError

LANDMARKS = 128
# A whole number of chunks, for elements of 4 bytes or more.
SPAN = 1 << 17
BLOCK_BYTES = 128 << 20
_ROWS_AT_ONCE = 16
# The exponent of a row of zeros: below that of any float.
_NO_EXPONENT = -2000


@dataclass(frozen=True, eq=False, repr=False)
class Projection:
    """The result of `pca`: the path of training on its principal components.

    Attributes:
        frames: The label of each row's frame.
        coordinates: An array with a row for each frame and a column for each component. The row of
            a frame whose weights are not finite is NaN.
        explained: Each component's share of the whole variance.
        runs: The name of each row's run if `trajstore.pca` made this, and otherwise None.

    Example:
        path = run.pca(components=2)
        print(path.coordinates[-1], path.explained)
    """

    frames: list[str]
    coordinates: np.ndarray
    explained: np.ndarray
    runs: list[str] | None = None

    def to_pandas(self) -> Any:
        """Return a pandas DataFrame with a row for each frame, and columns pc1, pc2 and so on."""
        columns = {f"pc{i + 1}": column for i, column in enumerate(self.coordinates.T)}
        names = ({} if self.runs is None else {"run": self.runs}) | {"frame": self.frames}
        return optional.load("pandas", "to_pandas").DataFrame({**names, **columns})

    def __repr__(self) -> str:
        shares = ", ".join(f"{share:.1%}" for share in self.explained)
        return f"<Projection of {text.plural(len(self.frames), 'frame')}, explaining {shares}>"


class _Products:
    """Inner products of the frames, each taken in units of 2 ** its exponent.

    Squares of float64 values overflow and underflow, and one frame may be far larger than the rest.
    """

    def __init__(self, count: int, marks: list[int]) -> None:
        self.marks = marks
        self.with_landmarks, self.squares = np.zeros((count, len(marks))), np.zeros(count)
        self.exponents = np.full(count, _NO_EXPONENT, np.intc)

    def add(self, other: "_Products") -> None:
        exponents = np.maximum(self.exponents, other.exponents)
        with np.errstate(all="ignore"):
            for one in (self, other):
                shifts = one.exponents - exponents
                both = shifts[:, None] + shifts[self.marks]
                np.ldexp(one.with_landmarks, both, out=one.with_landmarks)
                np.ldexp(one.squares, 2 * shifts, out=one.squares)
            self.with_landmarks += other.with_landmarks
            self.squares += other.squares
        self.exponents = exponents


def moving_spans(frames: FrameList, names: selection.Patterns) -> Steps[list[Span]]:
    """Return spans of the chosen float weights, skipping those that never change to save time."""
    chosen = selection.chosen(frames.title, names, frames.frames())
    specs: dict[str, TensorSpec] = {}
    still: dict[str, int] = {}
    schema = None
    for frame in frames.frames():
        if frame.schema is not schema:
            found = floats(frame, chosen)
            if schema is None:
                specs = found
                still = {name: frame.reader.digest(frame.slot(name)) for name in specs}
            _check_alike(frame, specs, found, frames)
            schema = frame.schema
        digest = frame.reader.digest
        still = {name: old for name, old in still.items() if digest(frame.slot(name)) == old}
        yield 0.0
    moving = [spec for name, spec in specs.items() if name not in still]
    return [span for spec in moving for span in selection.spans(spec, SPAN)]


def floats(frame: StoredFrame, chosen: list[str] | None) -> dict[str, TensorSpec]:
    own: dict[int, TensorSpec] = {}  # tied tensors count once
    for (name, slot), spec in zip(frame.slots.items(), frame.specs(), strict=True):
        if dtypes.is_float(spec.dtype) and (chosen is None or name in chosen):
            own.setdefault(
                slot if spec.alias_of is None else spec.alias_of, replace(spec, name=name)
            )
    return {spec.name: spec for spec in own.values()}


def _check_alike(
    frame: StoredFrame, first: dict[str, TensorSpec], found: dict[str, TensorSpec], of: FrameList
) -> None:
    old, new = ({(name, spec.shape) for name, spec in one.items()} for one in (first, found))
    if odd := sorted({name for name, _ in old ^ new}):
        where = "" if of.is_one_run else f" of {of.title}"
        way = "Take a slice of the run" if of.is_one_run else "Take runs of one architecture"
        raise UsageError(
            f"{frame.title} differs from the first frame{where} in having, or in the shape of, "
            f"{text.listing(odd)}. {way}, or pass the `names` that all share."
        )


def pca(frames: FrameList, components: int, names: selection.Patterns) -> Steps[Projection]:
    spans = yield from moving_spans(frames, names)
    return (yield from project(frames, components, spans))


def project(
    frames: FrameList, components: int, spans: list[Span], block_values: int | None = None
) -> Steps[Projection]:
    marks = frames.evenly(LANDMARKS)
    products = _Products(len(frames), marks)
    blocks = _blocks(spans, block_values or BLOCK_BYTES // 8 // (len(marks) + _ROWS_AT_ONCE))
    for number, block in enumerate(blocks):
        for done in _add_block(frames, block, products):
            yield (number + done) / len(blocks)
    return Projection(frames.labels, *_components(products, components))


def _blocks(spans: list[Span], size: int) -> list[list[Span]]:
    blocks: list[list[Span]] = []
    filled = size
    for span in spans:
        if filled + span.size > size:
            blocks.append([])
            filled = 0
        filled += span.size
        # The decoder remembers one run of chunks a tensor.
        if blocks[-1] and (blocks[-1][-1].name, blocks[-1][-1].stop) == (span.name, span.start):
            span = span._replace(start=blocks[-1].pop().start)
        blocks[-1].append(span)
    return blocks


def _add_block(frames: FrameList, block: list[Span], total: _Products) -> Iterator[float]:
    count, marks = len(frames), total.marks
    products, every = _Products(count, marks), frames.frames()
    # Measured from the first frame, since the path is short beside the weights themselves.
    origin = np.nan_to_num(_vector(next(frames.frames([0])), block), posinf=0, neginf=0)
    landmarks = np.empty((len(marks), origin.size))
    reads = len(marks) + count * (len(marks) < count)

    def fill(
        rows: np.ndarray, numbers: Sequence[int], source: Iterator[StoredFrame], done: int
    ) -> Iterator[float]:
        for i, (number, frame) in enumerate(zip(numbers, source, strict=False)):
            products.exponents[number] = _subtract(_vector(frame, block), origin, rows[i])
            yield (done + i) / reads

    yield from fill(landmarks, marks, frames.frames(marks), 0)
    buffer = np.empty((_ROWS_AT_ONCE, origin.size))
    for start in range(0, count, _ROWS_AT_ONCE):
        some = slice(start, min(start + _ROWS_AT_ONCE, count))
        rows = landmarks[some] if reads == len(marks) else buffer[: some.stop - start]
        if reads > len(marks):
            yield from fill(rows, range(some.start, some.stop), every, len(marks) + start)
        with np.errstate(all="ignore"):
            products.with_landmarks[some] = rows @ landmarks.T
            products.squares[some] = np.einsum("ij,ij->i", rows, rows)
        yield min(1.0, (len(marks) + start) / reads)
    total.add(products)


def _subtract(values: np.ndarray, origin: np.ndarray, out: np.ndarray) -> int:
    """Write `(values - origin) / 2**exponent` to `out`, and return the exponent."""
    with np.errstate(all="ignore"):
        np.subtract(values, origin, out=out)
        top = max(out.max(initial=0), -out.min(initial=0))
        if math.isinf(top) and np.isfinite(values).all():
            return _subtract(values / 2, origin / 2, out) + 1
        if top == 0:
            return _NO_EXPONENT
        if 1e-60 < top < 1e60 or not math.isfinite(top):
            return 0
        exponent = math.frexp(top)[1]
        np.ldexp(out, -exponent, out=out)
    return exponent


def _vector(frame: StoredFrame, block: list[Span]) -> np.ndarray:
    real = [moments.real_parts(span.read(frame)) for span in block]
    with np.errstate(all="ignore"):
        return np.concatenate([part.astype(np.float64) for part in real])


def _components(products: _Products, count: int) -> tuple[np.ndarray, np.ndarray]:
    squares, marks = products.squares, products.marks
    finite = np.isfinite(squares)
    coordinates, explained = np.zeros((len(squares), count)), np.zeros(count)
    coordinates[~finite] = np.nan
    useful = finite[marks] & (squares[marks] > 0)
    if not useful.any():
        return coordinates, explained
    rows = np.array(marks)[useful]
    lengths = np.sqrt(squares[rows])
    towards = products.with_landmarks[:, useful] / lengths  # as if each landmark had length 1
    values, vectors = np.linalg.eigh(towards[rows] / lengths[:, None])
    sound = values > 1e-13 * values[-1]
    path = towards[finite] @ (vectors[:, sound] / np.sqrt(values[sound]))
    exponent = products.exponents[finite].max()
    shifts = products.exponents[finite] - exponent
    path = np.ldexp(path, shifts[:, None])
    outside = max(0.0, np.ldexp(squares[finite], 2 * shifts).sum() - np.square(path).sum())
    left, singular, _ = np.linalg.svd(path - path.mean(0), full_matrices=False)
    with np.errstate(over="ignore"):
        found = np.ldexp((left * singular)[:, :count], exponent)
    # A component's sign is arbitrary: let training start on the negative side.
    coordinates[finite, : found.shape[1]] = found * np.where(found[0] > 0, -1, 1)
    variances = np.square(singular)
    explained[: found.shape[1]] = variances[:count] / ((variances.sum() + outside) or 1)
    return coordinates, explained
