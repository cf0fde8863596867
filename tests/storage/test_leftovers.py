"""In a store, a later writer collects what a kill has left, and a frame's requests do not grow."""

import contextlib
import itertools
import warnings

import numpy as np
import pytest

import trajstore
from tests.support.stores import Store
from trajstore import errors
from trajstore._history import open_files
from trajstore._storage import leases, segment_writer
from trajstore._storage.location import Location


def train(url, epochs, size=300, **options):
    random = np.random.default_rng(0)
    source = {"w": np.zeros(size), "m": trajstore.State(np.zeros(size))}
    with trajstore.Recorder(url, source, **{"resume": True} | options) as recorder:
        for _ in recorder.range(epochs):
            source["w"] += random.normal(size=size)
            recorder.log({"loss": 1.0})
            open_files.drain(Location.of(url))


KEEP = {"keep": trajstore.Keep(last=2)}
# What is there at first, what is killed, and the options of the writer that comes next.
STORIES = {
    "training": (lambda url: None, lambda url: train(url, 2), {}),
    "in parts": (lambda url: None, lambda url: train(url, 1, 6000), {"size": 6000}),
    "replacing": (
        lambda url: train(url, 2),
        lambda url: train(url, 1, append=False, resume=False),
        {},
    ),
    "keeping a few": (lambda url: train(url, 2, **KEEP), lambda url: train(url, 4, **KEEP), KEEP),
    "pruning": (lambda url: train(url, 4), lambda url: trajstore.prune(url, last=2), {}),
    "pruning stretches": (
        lambda url: train(url, 4, keep=trajstore.Keep(last=9)),
        lambda url: trajstore.prune(url, last=2),
        KEEP,
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_after_a_kill_at_any_change_the_next_writer_leaves_only_what_is_read(story, monkeypatch):
    monkeypatch.setattr(leases, "_is_dead", lambda lease: True)
    monkeypatch.setattr(segment_writer, "PART_BYTES", 20_000)
    prepare, killed, options = STORIES[story]
    prepare(url := Store.fresh())
    before = dict(Store.store)
    for changes in itertools.count(1):
        Store.store, Store.changes_left = dict(before), changes
        with contextlib.suppress(errors.StorageError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            killed(url)
        was_killed, Store.changes_left = not Store.changes_left, None
        train(url, 6, **options)
        Store.requests.clear()
        assert trajstore.verify(url).ok
        assert sorted(Store.store.keys() - {path for _, path in Store.requests}) == [], changes
        states = {name.split(".segments")[0] for name in Store.store if ".state-" in name}
        assert len(states) == 1, changes
        if not was_killed:
            break
    assert changes > 8


@pytest.mark.parametrize("options", [{}, KEEP, {"max_size": "600kB"}])
def test_the_requests_for_a_frame_do_not_grow_with_the_run(options):
    url, counts = Store.fresh(), []
    source = {"w": np.zeros(2000), "m": trajstore.State(np.zeros(2000))}
    with trajstore.Recorder(url, source, **options) as recorder:
        for epoch in range(360):
            source["w"] += np.random.default_rng(epoch).normal(size=2000)
            recorder.log({"loss": 1.0})
            open_files.drain(Location.of(url))
            counts.append(len(Store.requests))
    early, late = counts[239] - counts[119], counts[359] - counts[239]
    assert late < 1.15 * early
