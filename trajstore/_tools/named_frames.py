"""Finding the frames that a user has named for a copy."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trajstore._base import text
from trajstore.errors import NotFoundError, PositionError
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import Frames, view_of

Runs = Mapping[str | None, Frames]  # the groups that are copied


def find(source: str, runs: Runs, named: Any) -> dict[str | None, set[int]]:
    """Return the positions of the named frames, by group."""
    positions: dict[str | None, set[int]] = {group: set() for group in runs}
    if isinstance(named, Mapping) and not isinstance(named, Frame):
        wanted = [(_one_group(source, runs, group), names) for group, names in named.items()]
    else:
        wanted = [(runs, named)]
    for among, names in wanted:
        for name in _each(names):
            for group, frames in in_each_group(source, among, name, _look_up):
                positions[group].update(frame.index for frame in frames)
    return positions


def find_exact(source: str, runs: Runs, exact: Any) -> dict[str | None, set[int]]:
    """Return the positions of the `exact` frames by group. Warn of any that is already lossy."""
    positions = find(source, runs, exact)
    for group, run in runs.items():
        if lossy := [frame for frame in run[sorted(positions[group])] if not frame.exact]:
            text.warn(
                f"{view_of(run).history.title}: cannot make "
                f"{text.listing(one.label for one in lossy)} "
                f"exact, as the source has a tolerance of {max(one.tolerance for one in lossy):g} "
                "there. Those values are kept, with no further error."
            )
    return positions


def in_each_group(
    source: str, runs: Runs, name: Any, look_up: Callable[[Frames, Any], Any]
) -> list[tuple[str | None, Any]]:
    """Look up a name in each group that knows it, and raise if none does."""
    found, errors = [], []
    for group, run in runs.items():
        try:
            found.append((group, look_up(run, name)))
        except (NotFoundError, PositionError) as error:
            errors.append(error)
    if found:
        return found
    if not errors:
        raise NotFoundError(f"{source}: there are no frames, so {name!r} cannot be kept.")
    others = " No other group that is copied has it either." if len(errors) > 1 else ""
    if isinstance(name, int) and any(str(name) in run for run in runs.values()):
        others += f" A number is a position; for the label, write {str(name)!r}."
    raise type(errors[0])(f"{errors[0]}{others} Name another frame to keep.")


def _one_group(source: str, runs: Runs, group: Any) -> Runs:
    name = None if group == "" and "" not in runs else group  # as the report spells it
    if name not in runs:
        raise NotFoundError(
            f"{source}: frames are named in the group {group!r}, but those copied are "
            f"{text.listing(runs)}."
        )
    return {name: runs[name]}


def _each(names: Any) -> list[Any]:
    if names is None:
        return []
    is_one = isinstance(names, str | bytes | Frame) or getattr(names, "ndim", None) == 0
    is_mask = getattr(names, "dtype", None) == "bool"
    return list(names) if isinstance(names, Iterable) and not (is_one or is_mask) else [names]


def _look_up(run: Frames, name: Any) -> Iterable[Frame]:
    if isinstance(name, Frame) and name not in run:
        raise NotFoundError(f"{view_of(run).history.title}: {name!r} is not one of its frames.")
    found = run[name]
    return [found] if isinstance(found, Frame) else found
