"""`ARCHIVE[::GROUP][@FRAME]`, as it is typed."""

import os
import re
from dataclasses import dataclass

from trajstore._history.history import overview
from trajstore._storage.location import Location, host_end
from trajstore.errors import UsageError
from trajstore.trajectory import Trajectory
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import Frames, view_of


@dataclass(frozen=True)
class Address:
    path: str
    group: str | None = None
    frame: str | None = None

    def open(self) -> Trajectory:
        return Trajectory(self.path, group=self.group)


def parse(typed: str, *, with_frame: bool = True) -> Address:
    """Split a typed address into its path, group and frame.

    Any part may itself hold an @, so the path is taken to be the longest prefix that exists.
    """
    cuts = [match.start() for match in re.finditer("(?=::|@)", typed)] + [len(typed)]
    cuts = [cut for cut in cuts if cut >= host_end(typed)]
    existing = [cut for cut in cuts if os.path.exists(os.path.expanduser(typed[:cut]))]
    cut = existing[-1] if existing else cuts[0]
    path, rest = typed[:cut], typed[cut:]
    if not rest.startswith("::"):
        if rest and (existing or host_end(path)) and not with_frame:
            raise UsageError(f"{typed}: this command takes a whole archive. Leave out {rest!r}.")
        return Address(path, None, rest[1:] if rest else None)
    rest = rest[2:]
    if not with_frame or "@" not in rest:
        return Address(path, rest)
    group, _, frame = rest.partition("@")
    if "@" in frame:
        known, _ = overview(Location.of(path))
        for at in (match.start() for match in re.finditer("@", rest)):
            if rest[:at] in known:
                group, frame = rest[:at], rest[at + 1 :]
    return Address(path, group, frame)


def frame_of(run: Frames, typed: str) -> Frame:
    """Return the frame that a label, `#POSITION` or a rule such as `best:METRIC` names.

    A label wins over the other spellings, so that every frame can be named.
    """
    if typed not in run:
        if re.fullmatch(r"#[-+]?[0-9]{1,18}", typed):
            return run[int(typed[1:])]
        if rule := parse_best(typed):
            metric, mode = rule
            try:
                return run.best(metric, mode)
            except UsageError:
                raise UsageError(
                    f"{view_of(run).history.name}: cannot tell whether {metric!r} should be low "
                    "or high. "
                    f"Write min:{metric} or max:{metric}."
                ) from None
    return run.at(typed)


def parse_best(typed: str) -> tuple[str, str] | None:
    """Return the metric and mode of `best:METRIC`, `min:METRIC` or `max:METRIC`, or else None."""
    rule, colon, metric = typed.partition(":")
    if colon and rule in ("best", "min", "max"):
        return metric, "auto" if rule == "best" else rule
    return None


def parse_output(typed: str) -> tuple[str, str | None]:
    """Split `ARCHIVE[::GROUP]` into path and group, for an archive that may not exist yet."""
    start = host_end(typed)
    path, separator, group = typed[start:].partition("::")
    return typed[:start] + path, group if separator else None
