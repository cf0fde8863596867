"""Adding one checkpoint to the archive, and reporting what the archive does not hold of it."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trajstore._base import nesting, text
from trajstore._base.base_models import HUB
from trajstore._base.fields import FrameFields
from trajstore._base.types import (
    BY_LAYER_H5,
    KERAS_STORE,
    STATE,
    WEIGHT,
    Schema,
    Snapshot,
    snapshot_digest,
    tensor_digests,
)
from trajstore._checkpoints.importing import kinds
from trajstore._checkpoints.importing.found import FoundCheckpoint
from trajstore._checkpoints.importing.labelling import Labelled
from trajstore._checkpoints.importing.readback import ReadBack
from trajstore._frameworks.replay import LoadOptions, Player
from trajstore._frameworks.restore import Restorer
from trajstore._history import memory
from trajstore._history.naming import unique_names
from trajstore._history.requests import About, Storing
from trajstore._history.stored import StoredFrame
from trajstore.errors import MissingPackageError, ModelError, UsageError
from trajstore.trajectory import Trajectory
from trajstore.trajectory.frame import unwrap
from trajstore.trajectory.trajectory import open_run_of


@dataclass
class ImportReport:
    """What `import_checkpoints` did.

    Attributes:
        added: The labels of the new frames.
        already_there: The labels of the checkpoints that the archive had before.
        skipped: The files that were not taken for checkpoints.
        source_bytes: The size of the checkpoints.
        archive_bytes: The size of the archive afterwards.
        left_out: Everything that the archive does not hold, each as "path: what and why".

    Example:
        for line in trajstore.import_checkpoints("checkpoints/", "imported.tar").left_out:
            print(line)
    """

    added: list[str] = field(default_factory=list)
    already_there: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    source_bytes: int = 0
    archive_bytes: int = 0
    left_out: list[str] = field(default_factory=list)


class OtherWeightsError(UsageError):
    pass


class Adder:
    def __init__(self, run: Trajectory, model: Any, extra_classes: Any) -> None:
        self.run, self._model, self._readback = run, model, ReadBack(open_run_of(run))
        self.opened = open_run_of(run)
        self._player: Player | None = Player(LoadOptions(extra_classes))
        self._is_packed = self.opened.history.archive.features.is_packed
        self.lacks: dict[str, list[str]] = {}  # by label

    def close(self) -> None:
        self._readback.close()

    def add(
        self, one: Labelled, metrics: Mapping[str, float], with_state: bool, beside: bool
    ) -> bool:
        """Add a checkpoint, and return whether its frame is new.

        With `beside`, its state goes into a state file and not into the archive.
        """
        found, stamps = one.found, one.found.stamps()
        source: dict[str, Any] = {"name": found.name, "bytes": sum(size for size, _ in stamps)}
        source["modified"] = max(time for _, time in stamps)
        with_state &= self._is_packed
        if one.label in self.run:
            self._complete(one, unwrap(self.run.at(one.label)), source, with_state and not beside)
            self.add_metrics(one.label, metrics)
            return False
        raw, checkpoint = found.read(with_state=with_state, with_files=self._is_packed)
        snapshot = self._through_keras(found, raw, with_state).read_only()  # for the check
        source["state"] = checkpoint.state
        if checkpoint.left_out:
            source["left_out"] = text.listing(checkpoint.left_out)
        if checkpoint.secrets:
            source["secrets"] = text.listing(sorted(checkpoint.secrets))
        if snapshot is not raw:
            source["digest"] = snapshot_digest(raw)
        progress = checkpoint.progress
        fields = FrameFields(epoch=progress.epoch, step=progress.step, source=source)
        about = About(one.label, {**progress.metrics, **metrics}, checkpoint.metadata, fields)
        how = Storing(state=not beside, state_files=int(beside))
        self.opened.writer.append(lambda: snapshot, replace(about, time=stamps[0][1]), how)
        self._readback.check(one.label, snapshot.without_state() if beside else snapshot)
        self._account(one, checkpoint.state, with_state and not beside)
        return True

    def add_metrics(self, label: str, metrics: Mapping[str, float]) -> None:
        """Give a stored frame those of the metrics that it lacks."""
        known = unwrap(self.run.at(label)).info.metrics
        if not (new := {name: one for name, one in metrics.items() if name not in known}):
            return
        if self._is_packed:
            self.run.annotate(label, new)
        else:
            text.warn(f"{self.run.filename}: only a .tar can add metrics to its frame {label!r}.")

    def _complete(
        self, one: Labelled, frame: StoredFrame, source: dict[str, Any], with_state: bool
    ) -> None:
        """Check a known frame against its checkpoint, and add what it lacks and should have."""
        stored, has_state = frame.info.fields.source or {}, _has_state(frame)
        if source.items() <= stored.items() and "state" in stored:
            lacks = stored["state"] or one.found.state_files
            if has_state or not (with_state and lacks):
                self._account(one, stored["state"], has_state)
                return
        with_state |= has_state
        raw, checkpoint = one.found.read(with_state=with_state, with_files=self._is_packed)
        if snapshot_digest(raw) not in (stored.get("digest"), *frame.info.digests):
            raise OtherWeightsError(
                f"{self.opened.history.title} has a frame {one.label!r} with other weights than "
                f"{one.found.path}. If that is another run, import it into a group of its own."
            )
        snapshot = self._through_keras(one.found, raw, with_state) if frame.reader.models() else raw
        specs, known = snapshot.schema.tensors, frame.schema.tensors
        slots = {(spec.role, spec.key): slot for slot, spec in enumerate(known)}
        new = [
            at
            for at, (spec, digest) in enumerate(zip(specs, tensor_digests(snapshot), strict=True))
            if spec.role != WEIGHT
            if (slot := slots.get((spec.role, spec.key))) is None
            or frame.reader.digest(slot) != digest
        ]
        if with_state and new and frame.info.tolerance:  # what training goes on from is exact
            new = list(range(len(specs)))
        if new:
            self.opened.writer.add_values(frame.index, more := snapshot.with_slots(new).read_only())
            self._readback.check(one.label, more)
        self._account(one, checkpoint.state, with_state)

    def _account(self, one: Labelled, state: list[str], has_state: bool) -> None:
        found, lacks = one.found, []
        why = "which --state all imports" if self._is_packed else "which only a .tar can hold"
        if not has_state:
            lacks += [f"{found.path}: its training state ({', '.join(state)}), {why}"] * bool(state)
            lacks += [f"{path}: training state, {why}" for path in found.state_files.values()]
        if not self._is_packed:
            others = (path for name, path in found.others.items() if name not in found.state_files)
            lacks += [f"{path}: a file, {why}" for path in others]
        if program := kinds.WITHOUT_EXPORT.get(found.reader):
            lacks.append(
                f"{found.path}: its own format, which no export writes. Keep it if {program} is to "
                "resume from it"
            )
        frame = unwrap(self.run.at(one.label))
        if added := (frame.info.fields.source or {}).get("left_out"):
            lacks.append(f"{found.path}: {added}, which Keras did not write into it")
        if secrets := (frame.info.fields.source or {}).get("secrets"):
            lacks.append(f"{found.path}: the value of {secrets}, which is masked as a secret")
        if tolerance := frame.info.tolerance:
            lacks.append(f"{found.path}: its exact weights, which are stored within {tolerance:g}")
        for base in frame.reader.base_models():
            if base.kind != HUB and Path(base.name).is_relative_to(os.path.realpath(found.path)):
                lacks.append(f"{found.path}: its weights, which are the base of the archive")
        self.lacks[one.label] = lacks

    def _through_keras(self, found: FoundCheckpoint, raw: Snapshot, with_state: bool) -> Snapshot:
        """Load the checkpoint into a Keras model, if there is one, and capture it from there.

        Only a live model knows its weights' names and order.
        """
        is_whole_model = self._player and raw.schema.tree == KERAS_STORE and raw.models
        if self._model is None and not is_whole_model:
            return raw
        raw = replace(raw, arrays=tuple(raw.arrays))
        frame, model = memory.frame_of(str(found.path), found.name, raw), self._model
        if model is None:
            assert self._player
            try:
                model = self._player.show(frame)
            except (ModelError, MissingPackageError) as error:
                text.warn(f"{error} Its weights and config are imported as the file has them.")
                self._player = None
                return raw
        else:
            Restorer(model).restore(frame)
        is_native = False
        if with_state and _has_state(frame) and raw.schema.tree in (KERAS_STORE, BY_LAYER_H5):
            with contextlib.suppress(ModelError):  # then the state stays as the file has it
                Restorer(model, state=True).restore(frame)
                is_native = True
        taken = self.opened.capturer.snapshot(model, with_state=is_native)
        return _with_the_rest(taken, raw, self._model is not None)


def _has_state(frame: StoredFrame) -> bool:
    return any(not one.key.startswith("metrics/") for one in frame.of_role(STATE).specs())


def _with_the_rest(taken: Snapshot, raw: Snapshot, must: bool) -> Snapshot:
    """Join the model's tensors with those that only the file has.

    If the model lacks some of the file's weights, return the file's snapshot instead, unless
    `must`.
    """
    held, specs = set(tensor_digests(taken)), raw.schema.tensors
    lost = [at for at, digest in enumerate(tensor_digests(raw)) if digest not in held]
    lost_state = [at for at in lost if specs[at].role == STATE and "metrics/" not in specs[at].key]
    if not must and any(specs[at].role == WEIGHT for at in lost):
        return raw
    files = [at for at, spec in enumerate(specs) if nesting.is_reserved(spec.key)]
    more = raw.with_slots(sorted({*lost_state, *files}))
    own = (replace(one, alias_of=None) for one in more.schema.tensors)
    schema = Schema(tuple(unique_names([*taken.schema.tensors, *own])), taken.schema.tree)
    return replace(taken, schema=schema, arrays=(*taken.arrays, *more.arrays))
