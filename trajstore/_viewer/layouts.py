"""A tensor as a matrix, so that it can be drawn. The page finds an element's index the same way."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BAND = 1 << 20  # elements
_LARGEST_CONVOLUTION, _WIDEST_FILTER, _LEAST_WIDTH, _ASPECT = 1 << 26, 32, 16, 1.4
Axes = tuple[tuple[int, int], ...]  # each one's size and stride, the slowest first


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class PictureLayout:
    shape: tuple[int, ...]
    rows: Axes
    columns: Axes
    noun: str  # for the items that the matrix is tiled with: "row", "filter" or "value"
    item: tuple[int, int]  # its height and width
    tile: tuple[int, int] = (1, 1)  # of a filter, what one channel has
    axis: int = 0  # that counts the filters

    @property
    def whole(self) -> Window:
        height, width = (math.prod(size for size, _ in one) for one in (self.rows, self.columns))
        return Window(0, 0, height, width)

    def bands(self, window: Window) -> Iterator[tuple[int, int, int]]:
        """Yield each band that the window touches: its first row, and its range of elements."""
        size, (_, _, height, width) = math.prod(self.shape), self.whole
        step = height if self.noun == "filter" else max(1, BAND // (width or 1))
        for top in (
            range(window.top - window.top % step, window.top + window.height, step) if size else ()
        ):
            yield top, top * width, min(size, (top + step) * width)

    def arranged(self, flat: np.ndarray) -> np.ndarray:
        """Arrange a band's elements as rows, filling a wrapped vector's last row with zeros."""
        width = self.whole.width
        if self.noun == "filter":
            sizes, strides = zip(*self.rows, *self.columns, strict=True)
            steps = [stride * flat.strides[0] for stride in strides]
            return np.lib.stride_tricks.as_strided(flat, sizes, steps).reshape(-1, width)
        return (np.pad(flat, (0, rest)) if (rest := -flat.size % width) else flat).reshape(
            -1, width
        )

    def flat(self, row: int, column: int) -> int:
        found = 0
        for place, axes in ((row, self.rows), (column, self.columns)):
            for size, stride in reversed(axes):
                place, digit = divmod(place, size)
                found += digit * stride
        return found


def of(name: str, shape: tuple[int, ...]) -> PictureLayout:
    size, long = math.prod(shape), [one for one in shape if one != 1]
    if size and (axes := _convolution(name, shape)):
        return _by_filters(shape, *axes)
    if len(long) > 1 and 0 < (width := long[-1]) <= BAND:
        return PictureLayout(shape, ((size // width, width),), ((width, 1),), "row", (1, width))
    width = min(size, BAND, max(_LEAST_WIDTH, 2 ** round(math.log2(size or 1) / 2))) or 1
    return PictureLayout(shape, ((-(-size // width), width),), ((width, 1),), "value", (1, 1))


def _convolution(name: str, shape: tuple[int, ...]) -> tuple[int, int, list[int]] | None:
    """Guess a convolution kernel's axes of filters, channels and space; None for another tensor.

    A wrong guess only changes the picture.
    """
    count, last = len(shape), re.split("[./]", name)[-1].lower()
    if not 3 <= count <= 5 or math.prod(shape) > _LARGEST_CONVOLUTION:
        return None
    keras = count - 1, count - 2, list(range(count - 2))
    torch = 0, 1, list(range(2, count))
    if last.startswith("weight") or "kernel" in last:
        axes = keras if "kernel" in last else torch
    else:
        axes = min(keras, torch, key=lambda one: math.prod(shape[axis] for axis in one[2]))
    # A transposed kernel has the two the other way round. Each channel of a depthwise one, which
    # has a multiplier where the filters would be, is a filter of its own.
    is_transposed = re.search("transpose|deconv|convt|upconv", name.lower())
    if is_transposed or (axes is keras and "depthwise" in name.lower() and "pointwise" not in last):
        axes = axes[1], axes[0], axes[2]
    widest = max(shape[axis] for axis in axes[2])
    if count == 3 and "conv" not in name.lower():  # attention has three axes too
        return axes if widest <= min(shape) <= 11 and widest % 2 and 1 not in shape else None
    return axes if widest <= _WIDEST_FILTER else None


def _by_filters(
    shape: tuple[int, ...], filters: int, channels: int, space: list[int]
) -> PictureLayout:
    """Lay out each filter as a strip with a tile per channel, and narrow ones side by side."""
    axes = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
    down = [axes[space.pop(-2)]] if len(space) > 1 else []
    across = [axes[axis] for axis in (channels, *space)]
    (count, stride), (height, width) = (
        axes[filters],
        (math.prod(n for n, _ in one) for one in (down, across)),
    )
    beside = min(
        (n for n in range(1, min(count, 256) + 1) if not count % n),
        key=lambda n: abs(math.log(n * width / (count // n * height) / _ASPECT)),
    )
    rows, columns = ((count // beside, stride * beside), *down), ((beside, stride), *across)
    tile = height, width // shape[channels]
    return PictureLayout(shape, rows, columns, "filter", (height, width), tile, filters)
