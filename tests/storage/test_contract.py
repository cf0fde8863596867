"""What every `Source` and every `Sink` must do. A new back end joins the fixtures here."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from trajstore import errors
from trajstore._base import system
from trajstore._storage import files, local
from trajstore._storage.location import Location
from trajstore._storage.owned import OwnedFile

DATA = random.Random(0).randbytes(300_000)


class Local:
    options = None

    def __init__(self, folder):
        self.path = str(folder / "object")

    def put(self, data):
        with open(f"{self.path}.new", "wb") as file:
            file.write(data)
        system.replace(f"{self.path}.new", self.path)

    def open(self):
        return files.open_source(Location.of(self.path, self.options).called("object"))


class Remote:
    def __init__(self, store):
        self.store, self.path, self.options = store, f"{store.base}object", store.options

    def put(self, data):
        self.store.put("object", data)

    open = Local.open


@pytest.fixture(params=["local", "http", pytest.param("s3", marks=pytest.mark.full)])
def place(request, tmp_path):
    is_local = request.param == "local"
    return Local(tmp_path) if is_local else Remote(request.getfixturevalue(request.param))


@pytest.fixture
def source(place):
    place.put(DATA)
    return place.open()


def test_reads_are_short_only_at_the_end(source):
    assert source.size() == len(DATA)
    for offset, length in (
        (0, 9),
        (5, 0),
        (1000, 200_000),
        (299_990, 50),
        (300_000, 5),
        (10**7, 1),
    ):
        assert source.read(offset, length) == DATA[offset : offset + length]


def test_fetched_ranges_may_touch_overlap_and_repeat(source):
    ranges = [(50_000, 10), (50_010, 10), (2000, 30_000), (50_000, 10), (3000, 5), (299_990, 10)]
    ranges += [(31_000, 5000), (60_000, 9), (60_000, 90)]
    fetched = source.fetch(iter(ranges))
    assert [fetched.read(*one) for one in ranges] == [DATA[at : at + n] for at, n in ranges]


def test_threads_share_a_source(source):
    offsets = range(0, len(DATA), 7000)
    with ThreadPoolExecutor(8) as pool:
        assert b"".join(pool.map(lambda at: source.read(at, 7000), offsets)) == DATA


def test_replacement_is_noticed_and_never_read_unawares(place, source):
    assert source.is_at(place.path) and not source.is_stale()
    place.put(DATA[::-1])
    assert not source.is_at(place.path)
    assert source.is_stale() == (source.read(5000, 100) != DATA[5000:5100])


def test_missing_and_closed_are_named(place):
    with pytest.raises(errors.MissingFileError, match="object"):
        place.open()
    place.put(DATA)
    source = place.open()
    source.close()
    source.close()
    with pytest.raises(errors.UsageError, match=r"object.*closed"):
        source.read(0, 1)


@pytest.fixture(params=["locked", "owned"])
def sink(request, tmp_path):
    """With the place where its bytes are read."""
    place = Local(tmp_path)
    locked = local.create(place.path, "object", [b"start"], replace=False)
    return locked if request.param == "locked" else OwnedFile(place.path, locked), place


def test_source_sees_what_a_sink_writes_as_it_grows(sink):
    sink, place = sink
    source = place.open()
    sink.write(8, b"end")
    sink.write(1, b"m")
    assert source.features.grows and source.read(0, 99) == b"smart\0\0\0end"
    sink.truncate(3)
    sink.truncate(4)
    sink.sync()
    assert (source.size(), source.read(0, 99)) == (4, b"sma\0")


def test_sink_is_alone_until_it_is_closed(sink):
    sink, place = sink
    with pytest.raises(errors.LockedError):
        local.lock_existing(place.path, "object")
    sink.close()
    with pytest.raises(errors.UsageError, match="closed"):
        sink.write(0, b"late")
    local.lock_existing(place.path, "object").close()
