"""A program written against a release keeps working."""

from tests.support import interface, processes


def test_public_names_arguments_and_flags_are_the_listed_ones():
    listed = set((processes.ROOT / "tests" / "interface.txt").read_text().splitlines())
    found = set(interface.lines())
    assert sorted(listed - found) == [], "these were released, and must stay"
    assert sorted(found - listed) == [], "make these private, or list them in tests/interface.txt"
