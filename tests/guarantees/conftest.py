import os

import pytest

from tests.support import faults


@pytest.fixture
def no_sync(monkeypatch):
    """For tests that write thousands of archives and cut no power."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def story(path, no_sync):
    """Without parity, so that a fault has its whole effect."""
    faults.write_story(path, parity=False)
    return path.read_bytes()
