"""How much each layer changed in each frame."""

from collections.abc import Iterable

import numpy as np

from trajstore._analysis.stats_reader import Reading, ratio


class ChangeMap:
    """Each layer's update over its norm. It can go on as a run grows."""

    def __init__(self, readings: Iterable[Reading] = ()) -> None:
        self._rows: dict[str, int] = {}
        self._columns: list[tuple[np.ndarray, np.ndarray]] = []
        self._layers: list[str] | None = None
        for reading in readings:
            self.add(reading)

    def add(self, reading: Reading) -> None:
        if (layers := reading.weights.layers) is not self._layers:
            rows = [self._rows.setdefault(layer, len(self._rows)) for layer in layers]
            self._layers, self._places = layers, np.array(rows, np.intp)
        by_layer = reading.weights.by_layer
        with np.errstate(all="ignore"):
            # Not a counter such as PyTorch's num_batches_tracked, unless the layer has no more.
            floats = reading.weights.floats
            counted = floats | (by_layer(floats) == 0)[reading.weights.layer_numbers]
            update, before = (by_layer(x * counted) for x in (reading.update, reading.norm_before))
            # A layer that starts from zero has changed by all of its new norm.
            ratios = np.minimum(ratio(update, np.where(before == 0, update, before)), 1e38)
        spoiled = (reading.places >= 0) & ~np.isfinite(reading.update)
        spoiled |= reading.non_finite >= np.maximum(reading.weights.sizes, 1)
        ratios[by_layer(spoiled) > 0] = np.inf
        self._columns.append((self._places, ratios.astype(np.float32)))

    @property
    def layers(self) -> list[str]:
        return list(self._rows)

    def binned(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The first frame of each bin, then the end; and a layer's largest in each, as a row.

        Infinity marks values that are not finite, and NaN a frame with nothing to compare.
        """
        count = len(self._columns)
        edges = np.linspace(0, count, min(count, most) + 1).round().astype(int)
        table = np.full((len(edges) - 1, len(self._rows)), np.nan, np.float32)
        bins = np.searchsorted(edges, np.arange(count), "right") - 1
        for number, (rows, ratios) in zip(bins, self._columns, strict=True):
            table[number, rows] = np.fmax(table[number, rows], ratios)
        return edges, table.T
