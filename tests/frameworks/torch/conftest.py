import pytest
import torch

import trajstore


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def stored(path):
    """Appends its argument to a new archive, and gives a reader of that."""

    def store(source, **options):
        with trajstore.Trajectory(path, "w") as run:
            run.append(source, **options)
        return trajstore.Trajectory(path)

    return store
