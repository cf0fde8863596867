"""A rank's share of each frame: taken in the training's thread, and written in the background."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.boxes import Box
from trajstore._base.types import WEIGHT, checksum
from trajstore._formats.sharded import part_digests
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.torch.distributed import figures, messages
from trajstore._frameworks.torch.distributed.capture import Bind, CapturedShards, ShardCapturer
from trajstore._frameworks.torch.distributed.part_writer import Order, PartWriter
from trajstore._frameworks.torch.distributed.rank_groups import Handlers, RankGroup
from trajstore._history.history import History
from trajstore._history.queue import WriteJob, WriteQueue
from trajstore._storage.location import Location
from trajstore.errors import TrajstoreError


class RankWork:
    def __init__(
        self, ranks: RankGroup, capturer: Capturer, location: Location, group: str | None
    ) -> None:
        self.ranks, self.shard_capturer, self._location, self._group = (
            ranks,
            ShardCapturer(ranks, capturer),
            location,
            group,
        )
        self.part: PartWriter | None = None
        self.queue: WriteQueue | None = None

    def handlers(self, bind: Bind | None) -> Handlers:
        own: Handlers = {"digest": self._digest, "compare": self._compare, "write": self._start}
        return {**own, **(self.shard_capturer.handlers(bind) if bind else {})}

    @property
    def taken(self) -> CapturedShards:
        assert self.shard_capturer.taken
        return self.shard_capturer.taken

    def _weights(self) -> list[tuple[Any, np.ndarray]]:
        (snapshot := self.taken.snapshot).wait()
        pairs = zip(snapshot.schema.tensors, snapshot.arrays, strict=True)
        return [(spec, array) for spec, array in pairs if spec.role == WEIGHT]

    def _digest(self, _: None) -> np.ndarray:
        own = [checksum(dtypes.to_bytes(array, spec.dtype)) for spec, array in self._weights()]
        return part_digests.of_rank(np.array(own, np.uint64), self.ranks.rank).sum(keepdims=True)

    def _compare(self, position: int) -> bool:
        """Return whether the frame at `position` has this rank's weights, bit for bit."""
        with contextlib.closing(History.open(self._location, self._group)) as history:
            frame = history.frame(position)
            slots = {
                one.key: slot for one, slot in zip(frame.specs(), frame.slots.values(), strict=True)
            }
            for spec, array in self._weights():
                box = Box(*self.taken.boxes.get((WEIGHT, spec.key), Box.whole(spec.shape)))
                stored = frame.reader.read_box(slots[spec.key], box)
                ours, theirs = (dtypes.to_bytes(one, spec.dtype) for one in (array, stored))
                if not np.array_equal(ours, theirs):
                    return False
        return True

    def _start(self, order: dict[str, Any]) -> None:
        """Queue the writing of this rank's part, except on rank 0, whose writer queues its own."""
        if self.ranks.rank:
            assert self.queue
            held = [self.taken]  # to be let go of before rank 0 is told
            self.queue.submit(WriteJob(lambda: self._follow(Order(**order), held)))

    def _follow(self, order: Order, held: list[CapturedShards]) -> None:
        channel, scales = self.ranks.background, None
        self.ranks.let_the_call_end()
        with contextlib.suppress(TrajstoreError):  # rank 0 reports it, or the next call does
            if order.tolerance:
                scales = channel.exchange(self._trying(lambda: _norms(held[0])))
                if scales is None:
                    return
            channel.exchange(self._trying(lambda: self._write(order, held.pop(), scales)))

    def lead(
        self, order: Order, taken: CapturedShards, commit: Callable[[list[Any]], None]
    ) -> None:
        """Write rank 0's part, and call `commit` once every rank has its part on disk."""
        channel, size = self.ranks.background, self.ranks.size
        scales: list[Any] = [None] * size
        self.ranks.let_the_call_end()
        if order.tolerance:
            replies = channel.gather(self._trying(lambda: _norms(taken)))
            try:
                norms = messages.values_of(self.ranks.title, replies)
                scales = figures.scales(taken.layouts[False], norms)
            finally:
                channel.scatter(scales)
        replies = channel.gather(self._trying(lambda: self._write(order, taken, scales[0])))
        try:
            commit(messages.values_of(self.ranks.title, replies))
        finally:
            channel.scatter([None] * size)

    def _write(self, order: Order, taken: CapturedShards, scales: np.ndarray | None) -> Any:
        assert self.part
        taken.snapshot.wait()
        return self.part.write(order, taken, scales)

    def _trying(self, work: Callable[[], Any]) -> dict[str, Any]:
        try:
            return {"value": work()}
        except Exception as error:
            return messages.of_error(error, self.ranks.rank)

    def close(self) -> None:
        if self.queue:
            self.queue.drain()
        part, self.part = self.part, None
        self.shard_capturer.close()
        if part:
            part.close()


def _norms(taken: CapturedShards) -> np.ndarray:
    taken.snapshot.wait()
    return figures.norms(taken.snapshot)
