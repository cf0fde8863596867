"""How much each layer changed in each frame."""

from collections.abc import Iterable

import numpy as np

from trajstore._analysis.stats_reader import Breakage, Reading, ratio


class ChangeMap:
    """Collects each layer's update divided by its norm, and can be extended as a run grows."""

    def __init__(self, readings: Iterable[Reading] = ()) -> None:
        self.count, self._breakage = 0, Breakage()
        self._rows: dict[str, int] = {}
        self._blocks: list[tuple[int, np.ndarray, np.ndarray]] = []  # first frame, rows, ratios
        self._layers: list[str] | None = None
        for reading in readings:
            self.add(reading)

    def add(self, reading: Reading) -> None:
        weights = reading.weights
        if weights.layers is not self._layers:
            rows = [self._rows.setdefault(layer, len(self._rows)) for layer in weights.layers]
            self._layers, self._places = weights.layers, np.array(rows, np.intp)
            # Not a counter such as PyTorch's num_batches_tracked, unless the layer has no more.
            has_floats = weights.by_layer(weights.floats)[weights.layer_numbers]
            self._counted = weights.floats | ~has_floats
        with np.errstate(all="ignore"):
            update = weights.by_layer(reading.update * self._counted)
            before = weights.by_layer(reading.norm_before * self._counted)
            # A layer that starts from zero has changed by all of its new norm.
            ratios = np.minimum(ratio(update, np.where(before == 0, update, before)), 1e38)
            ratios = np.where(ratios > 0, np.maximum(ratios, 1e-37), ratios)
        spoiled = (reading.places >= 0) & ~np.isfinite(reading.update)
        ratios[weights.by_layer(spoiled | (self._breakage.read(reading) > 0))] = np.inf
        self._blocks.append((self.count, self._places, ratios.astype(np.float32)))
        self.count += len(ratios)

    @property
    def layers(self) -> list[str]:
        return list(self._rows)

    def binned(self, most: int, frames: range | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Divide the frames into at most `most` bins, and return their edges and a table.

        The table has a row for each layer, with its largest ratio in each bin. Infinity marks
        values that are not finite, and NaN a frame with nothing to compare it with.
        """
        frames = range(self.count) if frames is None else frames
        edges = np.linspace(frames.start, frames.stop, min(len(frames), most) + 1)
        edges = edges.round().astype(int)
        table = np.full((len(edges) - 1, len(self._rows)), np.nan, np.float32)
        for first, rows, ratios in self._blocks:
            own = np.arange(max(first, frames.start), min(first + len(ratios), frames.stop))
            bins, starts = np.unique(np.searchsorted(edges, own, "right") - 1, return_index=True)
            cells = np.ix_(bins, rows)
            table[cells] = np.fmax(table[cells], np.fmax.reduceat(ratios[own - first], starts))
        return edges, table.T
