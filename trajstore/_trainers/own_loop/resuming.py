"""Finding the frame that a `Recorder` goes on from, and putting it into the source."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._base.types import FrameKind
from trajstore._frameworks import loop_states
from trajstore._frameworks.capture import Capturer
from trajstore._frameworks.in_place import InPlace
from trajstore._frameworks.loop_states import Resumed
from trajstore._frameworks.restore import Restorer
from trajstore._frameworks.torch.distributed import own_pieces
from trajstore._frameworks.tree import Walk
from trajstore._frameworks.trees import Builder
from trajstore._history import memory
from trajstore._history.history import History, title_of
from trajstore._history.stored import StoredFrame
from trajstore._trainers import branches, resume_points, runs
from trajstore._trainers.own_loop import source_setup, sources
from trajstore._trainers.setups import resume_check, run_setup, settings
from trajstore._trainers.setups.resume_check import StoredRun
from trajstore._trainers.setups.run_setup import RunSetup
from trajstore.errors import ModelError

LOOP = "Recorder"


def frame_to_resume(history: History) -> StoredFrame | None:
    if (found := resume_points.latest(history)) is not None:
        return found
    infos = history.group.infos()
    trained = [at for at, info in enumerate(infos) if info.kind is not FrameKind.END]
    return history.frame(trained[-1]) if trained else None


def stored_run(history: History, frame: StoredFrame, walk: Walk) -> StoredRun:
    found = loop_states.of_loop(frame, LOOP, lambda stored: None)
    title = f"{title_of(history.name, history.group_name)}: frame {frame.label!r}"

    def overridden() -> Mapping[str, Any]:
        return source_setup.overridden(walk, frame)

    if found and found[1].setup:
        setup = RunSetup.from_text(found[1].setup)
    else:
        setup, then = resume_check.setup_without_a_record(history, frame), overridden()
        # Only a scheduler has kept the rate that the run began with.
        setup = replace(setup, overridden={k: v for k, v in then.items() if "initial_lr" in k})
        rates = {name: value for name, value in then.items() if name.endswith(" lr")}
        if changed := run_setup.differences(rates, source_setup.overridden(walk)):
            text.warn(
                f"{title}: {run_setup.listed(list(changed.values()))}, and the run goes on with "
                "the stored value. If you have changed it, choose another `group` for a new run."
            )
    return StoredRun(
        title,
        setup,
        lambda: contextlib.nullcontext(frame),
        overridden=overridden,
        is_followed=lambda: bool(runs.begun_after(history)),
    )


def of_parent(parent: StoredFrame, setup: RunSetup, step: int | None) -> Resumed | None:
    """Return the state of a branch's parent, if the script has its seed and its `step`."""
    seed = setup.notes.get(settings.SEED)
    frame = None if seed is None else branches.with_any_state(parent)
    found = None if frame is None else loop_states.of_loop(frame, LOOP, lambda stored: None)
    if found is None or found[1].setup is None or step not in (None, parent.info.fields.step):
        return None
    is_alike = RunSetup.from_text(found[1].setup).notes.get(settings.SEED) == seed
    return found[1] if is_alike else None


def restore(title: str, source: Any, frame: StoredFrame, agree: Callable[[], None]) -> Any:
    """Restore a frame into a source, and return the source with its new values."""
    stored, has_state = Builder(frame), frame.info.has_state
    own_pieces.place_what_is_new(stored, Walk(title, source, is_target=True))
    target = sources.as_it_grew(source, stored)
    try:
        restorer = Restorer(target, state=has_state, resumes=True, before_changing=agree)
        return restorer.restore(frame).restored
    except ModelError as error:
        if has_state:
            raise
        raise ModelError(f"{error} {resume_points.WITHOUT_STATE}") from None


def backup(title: str, source: Any, stored: StoredFrame) -> Callable[[], None] | None:
    """Copy a source, and return a function that puts it back; None if it has no values yet.

    Frozen weights that equal the `stored` frame's are not copied, as restoring leaves them alone.
    """
    capturer, specs = Capturer(title), stored.schema.tensors
    digests = {specs[slot].key: stored.reader.unread(slot).digest for slot in stored.slots.values()}
    capturer.in_place = InPlace(lambda: sys.maxsize, digests)
    walk = capturer.walk(source, True)
    if any(one.problem for one in walk.bindings) or not all(
        m.is_built for m in walk.models.values()
    ):
        return None
    (snapshot := capturer.copy(walk, None, None)).wait()
    frame = memory.frame_of(title, "before resuming", snapshot)
    frame.info = replace(frame.info, has_state=snapshot.schema.has_state)
    return lambda: sources.put_back(source, restore(title, source, frame, lambda: None))
