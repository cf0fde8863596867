"""Summarize an archive: its groups, models and tensors."""

import argparse
import json
import math
from typing import Any

from trajstore._analysis import selection
from trajstore._base import text
from trajstore._cli import addresses, output, terminal
from trajstore._history import attachments, earlier_runs, logs
from trajstore._history.history import History, overview
from trajstore._history.quota import usage
from trajstore._storage.location import Location, shown
from trajstore.trajectory import Trajectory
from trajstore.trajectory.frame import unwrap
from trajstore.trajectory.frames import view_of

_FRAMES_FOR_BASES = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    terminal.add_options(parser, "largest tensors")
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    screen = terminal.Screen.of(arguments)
    address = addresses.parse(arguments.archive, with_frame=False)
    names, size = overview(Location.of(address.path))
    names = names if address.group is None else [address.group]
    current = [name for name in names if not earlier_runs.is_set_aside(name)] or names
    report: dict[str, Any] = {"file": shown(address.path), "bytes": size}
    with Trajectory(address.path, group=next(iter(current), None)) as run:
        tree = run.groups
        shared = attachments.metadata_of_archive(view_of(run).history.archive)
        metadata = run.metadata if len(current) == 1 else shared
        report |= {"metadata": metadata, "attachments": list(run.attachments)}
        history = view_of(run).history
        report["files"] = usage.by_kind(history.location)
        if most := history.archive.max_size():
            report["quota"] = {"max_size": most, "used": usage.of_all_files(history.location)}
    report["groups"] = [
        _group(address.path, name) | {"parent": tree[name].parent} for name in names
    ]
    if arguments.json:
        output.print_json(report)
        return
    frames = text.plural(sum(group["frames"] for group in report["groups"]), "frame")
    print(f"{output.name(address.path)}: {frames}, {text.size(report['bytes'])}")
    if beside := [
        f"{text.plural(one['count'], kind)} of {text.size(one['bytes'])}"
        for kind, one in report["files"].items()
        if one["count"]
    ]:
        screen.say(f"beside it: {', '.join(beside)}")
    if quota := report.get("quota"):
        print(f"quota: {usage.in_words(quota['used'], quota['max_size'])}, with its state files")
    if report["metadata"]:
        line = f"metadata: {json.dumps(report['metadata'])[:500]}"
        print(
            line if len(line) <= (screen.width or len(line)) else f"{line[: screen.width][:-3]}..."
        )
    if report["attachments"]:
        print(f"attachments: {text.listing(report['attachments'])}")
    if any(group["parent"] for group in report["groups"]):
        print(f"\n{tree}")
    for group in report["groups"]:
        _print_group(screen, group, with_tensors=current == [group["name"]])
    if len(current) > 1:
        print(f"\nFor a group's tensors: trajstore info {output.name(address.path)}::GROUP")


def _group(path: str, name: str | None) -> dict[str, Any]:
    with Trajectory(path, group=name) as run:
        report: dict[str, Any] = {"name": name, "frames": len(run)}
        last, history = unwrap(run[-1]) if len(run) else None, view_of(run).history
        specs = [] if last is None else last.specs()
        own = [spec for spec in specs if spec.alias_of is None]
        models = () if last is None else last.reader.models()
        infos = history.group.infos()
        tolerances = [info.tolerance for info in infos if info.tolerance]
        return report | {
            "inexact": len(tolerances),
            "tolerance": max(tolerances, default=0.0),
            "dropped": history.group.dropped_count(),
            "first": None if last is None else run[0].label,
            "last": None if last is None else last.label,
            "set_aside": earlier_runs.is_set_aside(name),
            "earlier_runs": earlier_runs.of_group(name, history.archive.group_names()),
            "fits": output.starts_of_fits(infos),
            "metrics": list(
                dict.fromkeys([*run[-1000:].metrics, *logs.names_between_frames(history.group)])
            ),
            "tags": {tag: run[at].label for tag, at in history.group.tags().items()},
            "models": [
                {"part": model.key or None}
                | {k: model.description.details.get(k) for k in ("class", "framework", "version")}
                for model in models
                if model.description
            ],
            "bases": _bases(history),
            "parameters": sum(math.prod(spec.shape) for spec in own),
            "frame_bytes": sum(spec.nbytes for spec in own),
            "tensors": [{"name": s.name, "dtype": s.dtype, "shape": s.shape} for s in specs],
        }


def _bases(history: History) -> list[str]:
    """List the bases that a group stands on. A frame inherits them until its next keyframe."""
    positions = selection.evenly(len(history), _FRAMES_FOR_BASES)
    names = (name for frame in history.frames(positions) for name in frame.reader.base_models())
    return list(dict.fromkeys(map(str, names)))


def _print_group(screen: terminal.Screen, group: dict[str, Any], with_tensors: bool) -> None:
    lines = {}
    if group["name"] is not None:
        lines["group"] = group["name"] + (
            " (an earlier run, set aside)" if group["set_aside"] else ""
        )
    lines["frames"] = f"{group['frames']:,}"
    if group["frames"]:
        lines["frames"] += f", from {group['first']!r} to {group['last']!r}"
        lines["weights"] = (
            f"{text.plural(group['parameters'], 'value')} in "
            f"{text.plural(len(group['tensors']), 'tensor')}, "
            f"{text.size(group['frame_bytes'])} a frame before compression"
        )
    if group["inexact"] or group["dropped"]:
        ways = [f"{group['frames'] - group['inexact']:,} exact"]
        if group["inexact"]:
            ways.append(f"{group['inexact']:,} within a tolerance of {group['tolerance']:.2g}")
        if group["dropped"]:
            ways.append(f"{group['dropped']:,} more dropped, but for their metrics")
        lines["stored"] = "; ".join(ways)
    if len(group["fits"]) > 1:
        lines["fits"] = (
            f"{len(group['fits']):,}, whose first frames are {text.listing(group['fits'])}"
        )
    if group["earlier_runs"]:
        lines["earlier"] = f"runs set aside as {text.listing(group['earlier_runs'])}"
    lines["base"] = "; ".join(f"{base}, which is kept elsewhere" for base in group["bases"])
    lines["model"] = "; ".join(
        f"{model['part'] + ': ' if model['part'] else ''}{model['class']} "
        f"({model['framework']} {model['version']})"
        for model in group["models"]
    )
    lines["metrics"] = ", ".join(group["metrics"])
    lines["tags"] = ", ".join(f"{tag} = {label}" for tag, label in group["tags"].items())
    print()
    for name, value in lines.items():
        if value:
            screen.say(f"{name:9}{text.printable(value)}", 9)
    if with_tensors and group["tensors"]:
        print()
        _print_tensors(screen, group["tensors"])


def _print_tensors(screen: terminal.Screen, tensors: list[dict[str, Any]]) -> None:
    if screen.top:
        tensors = sorted(tensors, key=lambda one: -math.prod(one["shape"]))[: screen.top]
    rows = [[one["name"], one["dtype"], text.shape(one["shape"])] for one in tensors]
    if not screen.sums_up(len(rows)):
        screen.table(("tensor", "dtype", "shape"), rows, left=3, spare=[1])
        return

    def shared(own: list[int], column: int) -> str:
        return found.pop() if len(found := {rows[at][column] for at in own}) == 1 else "various"

    layers = terminal.by_layer(row[0] for row in rows).items()
    summed = [[name, shared(own, 1), shared(own, 2), f"{len(own):,}"] for name, own in layers]
    header = "tensor", "dtype", "shape", "count"
    screen.table(header, summed, left=3, spare=[1], note=terminal.summed_up(len(rows)))
