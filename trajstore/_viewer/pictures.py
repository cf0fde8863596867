"""Drawing a tensor of two frames. A pixel shows its element furthest from zero, or a NaN."""

import math
from dataclasses import asdict

import numpy as np

from trajstore._base import moments
from trajstore._base.progress import Steps
from trajstore._viewer.answers import Answer, exact, marked, packed
from trajstore._viewer.layouts import PictureLayout, Window
from trajstore._viewer.tensors import Band, Pair

PIXELS = 128, 192  # down and across
_TEXTS, _LISTED = 1024, 12


def picture(pair: Pair, window: Window, pixels: tuple[int, int] = PIXELS) -> Steps[Answer]:
    """Draw a window of a tensor. For the whole tensor, add its figures and largest changes."""
    layout, is_whole = pair.layout, window == pair.layout.whole
    factors = [-(-size // most) or 1 for size, most in zip(window[2:], pixels, strict=True)]
    sides = [side for side in ("a", "b", "delta") if side not in pair.notices]
    images = {side: _Image(window, factors) for side in sides}
    figures, texts = _Figures(layout), {side: list[str]() for side in sides}
    is_plain = all(one.dtype in ("float32", "float16", "bfloat16") for one in pair.specs.values())
    cells = window.height * window.width
    for band in pair.bands(window):
        matrices = {side: layout.arranged(values) for side, values in band.drawn.items()}
        for side, image in images.items():
            image.add(band.top, matrices[side])
        if is_whole:
            figures.add(band, matrices)
        if factors == [1, 1] and (cells == 1 or (cells <= _TEXTS and not is_plain)):
            bottom = min(window.top + window.height, band.top + len(matrices[sides[0]]))
            for row in range(max(window.top, band.top), bottom):
                for column in range(window.left, window.left + window.width):
                    for side, text in _texts(layout, band, row, column).items():
                        texts[side].append(text)
        yield max(0, band.top - window.top) / window.height
    return {
        "layout": asdict(layout),
        "window": window,
        "factors": factors,
        "notices": pair.notices,
        "names": {side: one.name for side, one in pair.specs.items()},
        "dtypes": {side: one.dtype for side, one in pair.specs.items()},
        "bounds": pair.bounds,
        "images": {side: one.answer() | {"texts": texts[side]} for side, one in images.items()},
        "whole": figures.answer() if is_whole else None,
    }


def cell(pair: Pair, window: Window, side: str) -> Steps[Answer]:
    """Find the element that a pixel shows, and return its place and exact values."""
    found, best = {}, -1.0
    for band in pair.bands(window) if side not in pair.notices else ():
        top = max(window.top, band.top)
        part = _within(window, band.top, pair.layout.arranged(band.drawn[side]))
        row, column = divmod(int(np.argmax(sizes := _ranked(part))), window.width)
        if sizes[row, column] > best:
            best, place = sizes[row, column], (top + row, window.left + column)
            found = {"place": place, "texts": _texts(pair.layout, band, *place)}
        yield max(0, band.top - window.top) / window.height
    return found


def _ranked(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), np.inf, np.abs(values))


def _within(window: Window, top: int, matrix: np.ndarray) -> np.ndarray:
    rows = slice(max(0, window.top - top), window.top + window.height - top)
    return matrix[rows, window.left : window.left + window.width]


def _texts(layout: PictureLayout, band: Band, row: int, column: int) -> dict[str, str]:
    if (flat := layout.flat(row, column)) >= math.prod(layout.shape):
        return dict.fromkeys(band.drawn, "")
    at = flat - band.top * layout.whole.width
    own = {side: values[at] for side, values in band.stored.items()}
    texts = {side: exact(value) for side, value in own.items()}
    if "delta" in band.drawn:
        are_whole = all(value.dtype.kind in "iub" for value in own.values())
        change = str(int(own["b"]) - int(own["a"])) if are_whole else None
        texts["delta"] = change or exact(band.drawn["delta"][at])
    return texts


class _Image:
    def __init__(self, window: Window, factors: list[int]) -> None:
        self._window, self._factors = window, factors
        shape = [-(-size // factor) for size, factor in zip(window[2:], factors, strict=True)]
        self._ends = {np.maximum: np.zeros(shape), np.minimum: np.zeros(shape)}

    def add(self, top: int, matrix: np.ndarray) -> None:
        (down, across), offset = self._factors, max(0, top - self._window.top)
        part = _within(self._window, top, matrix)
        with np.errstate(all="ignore"):
            for way, image in self._ends.items():
                rows = np.ascontiguousarray(_fold(part, offset, down, way).T)
                found = _fold(rows, 0, across, way).T
                own = image[offset // down :][: len(found)]
                way(own, found, out=own)

    def answer(self) -> Answer:
        """Return the pixels as float32 multiples of a `unit`, so that any float64 fits."""
        high, low = self._ends.values()
        values = np.where(high >= -low, high, low)
        top = np.abs(values[np.isfinite(values)]).max(initial=0)
        unit = 1.0 if top == 0 or 1e-30 < top < 3e38 else top
        with np.errstate(all="ignore"):
            short = (values / unit).astype(np.float32)
        lost = (short == 0) & (values != 0)
        short[lost] = np.copysign(1e-45, values[lost])
        is_exact = unit == 1 and np.array_equal(short, values, equal_nan=True)
        return {"values": packed(short), "unit": unit, "exact": bool(is_exact)}


def _fold(values: np.ndarray, offset: int, factor: int, way: np.ufunc) -> np.ndarray:
    """Reduce every `factor` rows to one. `values` starts at row `offset` of the whole."""
    if factor == 1:
        return values
    head = min(-offset % factor, len(values))
    tail = len(values) - (len(values) - head) % factor
    body = values[head:tail].reshape(-1, factor, values.shape[1])
    parts = values[None, :head], body, values[None, tail:]
    return np.concatenate([way.reduce(one, 1) for one in parts if one.size])


class _Figures:
    def __init__(self, layout: PictureLayout) -> None:
        self._layout, self._stayed_nan = layout, 0
        self._pieces: dict[str, list[moments.Piece]] = {}
        self._items: list[tuple[float, Answer]] = []

    def add(self, band: Band, matrices: dict[str, np.ndarray]) -> None:
        for side, values in band.drawn.items():
            self._pieces.setdefault(side, []).extend(own := moments.pieces(values, None))
        if "delta" in matrices:  # which came last
            change = moments.merge(own)
            if change.non_finite:
                self._stayed_nan += int(
                    (np.isnan(band.drawn["a"]) & np.isnan(band.drawn["b"])).sum()
                )
            with np.errstate(all="ignore"):
                self._add_items(band.top, matrices["delta"], max(-change.min, change.max))

    def _add_items(self, top: int, delta: np.ndarray, largest: float) -> None:
        height, width = self._layout.item
        items = delta.reshape(-1, height, delta.shape[1] // width, width)
        unit = largest if largest > 0 and not 1e-9 < largest < 1e9 else 1.0
        scaled = items if unit == 1 else items.astype(np.float64) / unit
        norms = (
            np.sqrt(np.einsum("aibj,aibj->ab", scaled, scaled).ravel()).astype(np.float64) * unit
        )
        ranks = _ranked(norms)
        least = np.partition(ranks, -_LISTED)[-_LISTED] if len(ranks) > _LISTED else 0
        most = [*np.flatnonzero(ranks > least), *np.flatnonzero(ranks == least)[:_LISTED]]
        for number in (int(one) for one in most if ranks[one] > 0):
            line, across = divmod(number, items.shape[2])
            own = items[line, :, across]
            row, column = divmod(int(np.argmax(_ranked(own))), width)
            item = {
                "number": number + top // height * items.shape[2],
                "norm": marked(float(norms[number])),
                "largest": marked(float(own[row, column])),
                "place": (top + line * height + row, across * width + column),
            }
            self._items.append((ranks[number], item))
        self._items = sorted(self._items, key=lambda one: (-one[0], one[1]["number"]))[:_LISTED]

    def answer(self) -> Answer:
        found: Answer = {"items": [item for _, item in self._items]}
        for side, pieces in self._pieces.items():
            own = moments.merge(pieces)
            found[side] = {"min": own.min, "max": own.max, "odd": own.non_finite}
            found[side] |= {"rms": math.hypot(own.mean, own.std), "mean": own.mean, "std": own.std}
            if side == "delta":
                found[side]["changed"] = (
                    math.prod(self._layout.shape) - own.zeros - self._stayed_nan
                )
        return found
