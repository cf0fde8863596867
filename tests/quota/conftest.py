import os

import pytest

from tests.support import quotas


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def disk(monkeypatch, tmp_path):
    return quotas.Disk(monkeypatch, tmp_path)
