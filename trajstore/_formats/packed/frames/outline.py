"""What a writer works out once for each schema."""

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import UNTRAINED, WEIGHT, Schema
from trajstore._formats.packed.frames.chunk_moments import ChunkMoments
from trajstore._formats.packed.frames.plans import lineage
from trajstore._formats.packed.log.pages import Ref


class Outline:
    """Lists of facts about a schema's tensors. They leave out tensors that are tied to another."""

    def __init__(self, schema: Schema) -> None:
        self.schema, every = schema, schema.tensors
        self.page: tuple[Ref | None, int] | None = None  # where it was stored, and its length
        self.slots = [slot for slot, spec in enumerate(every) if spec.alias_of is None]
        self.specs = specs = [every[slot] for slot in self.slots]
        self.dtypes = [spec.dtype for spec in specs]
        self.sizes = np.array([spec.nbytes for spec in specs], np.int64)
        self.lineages = list(map(lineage, specs))
        self.is_measured = [one.role == WEIGHT and dtypes.is_number(one.dtype) for one in specs]
        self.measured_mask = np.array(self.is_measured, bool)
        # The elements of a statistic or a table can differ by orders of magnitude.
        trained = [one.role == WEIGHT and not UNTRAINED.search(one.name) for one in specs]
        self.is_trained = np.array(trained, bool)
        owners = [slot if one.alias_of is None else one.alias_of for slot, one in enumerate(every)]
        self.positions = np.searchsorted(self.slots, owners)  # of each slot's values, in the lists
        self.weights = self.positions[np.array([one.role == WEIGHT for one in every], bool)]
        self.chunk_moments = ChunkMoments()
        self.tied = np.flatnonzero(np.arange(len(every)) != owners)
