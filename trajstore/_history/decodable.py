"""Checking that frames can be decoded, without holding any of them whole."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import xxhash

from trajstore._base import dtypes, memory_use, on_disk
from trajstore._formats.checked import Fault
from trajstore._formats.protocol import FrameReader, GroupReader, MovedError
from trajstore._formats.stretches.reading import DroppedError
from trajstore.errors import BaseModelError, DamageError

Failure = DamageError | BaseModelError
Failures = dict[str, Failure]  # by a tensor's name
_SMALL_BYTES, _FRAMES_AT_ONCE = 8 << 20, 64
_FAILURES = DamageError, BaseModelError


def failures(frames: Sequence[FrameReader], slots: Sequence[int] | None = None) -> list[Failures]:
    """Decode consecutive frames, or some slots of them, and return what fails in each.

    A few tensors go through all the frames before the next do, so each delta is decoded once.
    """
    with memory_use.sparing():
        alike = itertools.groupby(frames, key=lambda frame: frame.schema.tensors)
        return [one for _, some in alike for one in _of_alike(list(some), slots)]


def of_group(group: GroupReader) -> Iterator[Failures]:
    """Yield what fails in each frame. One that cannot even be opened has no failures here."""
    start = 0
    while start < len(group):
        opened: list[FrameReader | None] = []
        size = 0
        # A small frame stays in memory for the next, and needs no company.
        while start + len(opened) < len(group) and (not opened or size > _SMALL_BYTES):
            opened.append(frame := _opened(group, start + len(opened)))
            size = max(size, sum(one.nbytes for one in frame.schema.tensors) if frame else 0)
            if len(opened) == _FRAMES_AT_ONCE:
                break
        try:
            found = iter(failures([one for one in opened if one is not None]))
        except MovedError:  # by a live writer, so they are opened again where they are now
            continue
        yield from ({} if one is None else next(found) for one in opened)
        start += len(opened)


def _opened(group: GroupReader, position: int) -> FrameReader | None:
    with contextlib.suppress(DamageError, DroppedError):
        return group.open(group.info(position), explain=False)
    return None


def require(frame: FrameReader, slots: Sequence[int] | None = None) -> None:
    for failure in failures([frame], slots)[0].values():
        raise failure


def _of_alike(frames: list[FrameReader], chosen: Sequence[int] | None) -> list[Failures]:
    specs, found = frames[0].schema.tensors, [dict[int, Failure]() for _ in frames]
    slots = range(len(specs)) if chosen is None else chosen
    owners = {at: at if (tied := specs[at].alias_of) is None else tied for at in slots}
    distinct = list(dict.fromkeys(owners.values()))
    for batch in on_disk.batches([specs[slot].nbytes for slot in distinct]):
        some = distinct[batch.start : batch.stop]
        is_large = len(some) == 1 and specs[some[0]].nbytes > memory_use.BATCH_BYTES
        if is_large and frames[0].has_pieces and specs[some[0]].dtype not in dtypes.VARIABLE:
            _in_pieces(frames, some[0], found)
            continue
        for frame, own in zip(frames, found, strict=True):
            try:
                frame.read(some)
            except _FAILURES:
                for slot in some:
                    with _noting(own, slot):
                        frame.read([slot])
    return [{specs[at].name: own[owners[at]] for at in slots if owners[at] in own} for own in found]


@contextlib.contextmanager
def _noting(found: dict[int, Failure], slot: int) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        found[slot] = error.with_traceback(None)  # which would keep the arrays in memory


def _in_pieces(frames: list[FrameReader], slot: int, found: list[dict[int, Failure]]) -> None:
    tensor, digests = frames[0].unread(slot), [xxhash.xxh3_64() for _ in frames]
    for start, stop in on_disk.spans(tensor.size, tensor.dtype.itemsize):
        for frame, digest, own in zip(frames, digests, found, strict=True):
            with _noting(own, slot):
                if slot not in own:
                    digest.update(frame.read_elements(slot, start, stop).view("u1").data)
    for frame, digest, own in zip(frames, digests, found, strict=True):
        if slot not in own and frame.unread(slot).digest not in (None, digest.intdigest()):
            name = frame.schema.tensors[slot].name
            own[slot] = Fault(name, "the decoded values do not match their digest")
