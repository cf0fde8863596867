"""A program written against a release keeps working."""

import pytest

from tests.support import interface, processes


@pytest.mark.parametrize("trainers", [False, pytest.param(True, marks=pytest.mark.full)])
def test_public_names_arguments_and_flags_are_the_listed_ones(trainers):
    starts = tuple(f"trajstore{name}." for name in interface.TRAINERS)
    lines = (processes.ROOT / "tests" / "interface.txt").read_text().splitlines()
    listed = {line for line in lines if line.startswith(starts) == trainers}
    found = set(interface.of_modules(interface.TRAINERS) if trainers else interface.lines())
    assert sorted(listed - found) == [], "these were released, and must stay"
    assert sorted(found - listed) == [], "make these private, or list them in tests/interface.txt"
