"""Importing the revisions of a model on the Hugging Face Hub, one at a time."""

import contextlib
import fnmatch
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trajstore._base import optional, text
from trajstore._base import progress as progress_bar
from trajstore._checkpoints.formats import arrays, pytorch, torch_files
from trajstore._checkpoints.formats.checkpoint import Checkpoint, Progress
from trajstore._checkpoints.importing import revisions
from trajstore._checkpoints.importing.adding import Adder, ImportReport
from trajstore._checkpoints.importing.found import TRAINER_STATE, FoundCheckpoint
from trajstore._checkpoints.importing.labelling import Labelled
from trajstore._checkpoints.importing.revisions import Revision
from trajstore._formats import safetensors
from trajstore._frameworks.tree import Walk
from trajstore._history.state_files.names import group_mark
from trajstore._storage.local import os_errors
from trajstore.errors import FormatError, NotFoundError, StorageError, UsageError

T = TypeVar("T")
START = "hf://"
_INDEX = ".index.json"
# In the order in which `from_pretrained` looks for them.
_WEIGHTS = [
    *("model.safetensors", f"model.safetensors{_INDEX}"),
    *("pytorch_model.bin", f"pytorch_model.bin{_INDEX}"),
    *("adapter_model.safetensors", "adapter_model.bin"),
]
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".md")
_WAITS = (1, 2, 5, 15, 30, 60, 120, 300)  # seconds, before each further try
_PASSING = (408, 429, 500, 502, 503, 504)


class HubImport:
    def __init__(self, source: str, include: Sequence[str] | None) -> None:
        if not (match := re.fullmatch(rf"{START}([\w.-]+(?:/[\w.-]+)?)(?:@(.+?))?/?", source)):
            raise UsageError(f"{source}: expected a model on the Hub, as in hf://org/model.")
        self._title, self._repository, self._named = source, match[1], match[2]
        client = optional.load("huggingface_hub", f"{source}: importing it")
        self._api, self._include = client.HfApi(), list(include) if include else None
        self._not_taken: dict[str, None] = {}

    def revisions(self, patterns: Sequence[str] | None) -> list[Revision]:
        """List the branches and tags that match; without patterns, the one that the URL names."""
        if patterns and self._named:
            raise UsageError(
                f"{self._title}: name a revision after '@' or by `revisions`, not both."
            )
        if not patterns:
            name = self._named or "main"
            found = self._patiently(partial(self._api.model_info, self._repository, revision=name))
            return revisions.matching(self._title, {name: found.sha}, ["*"])
        refs = self._patiently(partial(self._api.list_repo_refs, self._repository))
        commits = {one.name: one.target_commit for one in (*refs.tags, *refs.branches)}
        return revisions.matching(self._title, commits, patterns)

    def add_all(self, chosen: Sequence[Revision], adder: Adder, progress: bool) -> ImportReport:
        report, run = ImportReport(), adder.run
        last = run[-1].metadata if len(run) else {}
        if "commit" in last and last.get("include") != self._include:
            raise UsageError(
                f"{self._title}: {run.filename} has another choice of tensors. Pass the same "
                "`include`, or import into another file or group."
            )
        new = [one.name for one in chosen if one.label not in run]
        if new and not revisions.is_after(self._title, new[0], str(last.get("revision", ""))):
            text.warn(
                f"{run.filename}: {new[0]!r} is older than its last frame, and will follow it. For "
                "a history in order, import all the revisions into a new archive."
            )
        for one in progress_bar.track(chosen, "import", progress, "revision"):
            if one.label in run and run[one.label].metadata.get("commit") == one.commit:
                report.already_there.append(one.label)
                continue
            with _folder_for(adder, one.commit) as folder:
                found = self._download(one, folder)
                is_new = adder.add(Labelled(found, Progress(), one.label), {}, False, False)
                run.flush()
                report.source_bytes += sum(size for size, _ in found.stamps())
            (report.added if is_new else report.already_there).append(one.label)
        report.left_out = [line for lines in adder.lacks.values() for line in lines]
        if self._not_taken:
            names = text.listing(self._not_taken)
            report.left_out.append(f"{self._title}: {names}, which were not downloaded")
        if self._include:
            report.left_out.append(f"{self._title}: the tensors that `include` does not match")
        return report

    def _download(self, revision: Revision, folder: str) -> FoundCheckpoint:
        title = f"{self._title}, revision {revision.name!r}"

        def get(name: str) -> Path:
            where = {"revision": revision.commit, "cache_dir": folder}
            download = partial(self._api.hf_hub_download, self._repository, name, **where)
            return Path(self._patiently(download))

        listing = partial(self._api.list_repo_files, self._repository, revision=revision.commit)
        names = self._patiently(listing)
        if (first := next((one for one in _WEIGHTS if one in names), None)) is None:
            raise FormatError(
                f"{title}: it has none of {text.listing(_WEIGHTS)}. Leave it out of the patterns."
            )
        shards = [first]
        if first.endswith(_INDEX):
            shards = self._shards_in(title, get(first))
        beside = [
            name
            for name in names
            if "/" not in name and name.endswith(_SMALL_FILES) and not self._include
            if name == first or not name.endswith((_INDEX, TRAINER_STATE))
        ]
        taken = {first, *shards, *beside, ".gitattributes"}
        self._not_taken |= dict.fromkeys(one for one in names if one not in taken)
        files, others = tuple(map(get, shards)), {name: get(name) for name in beside}
        return FoundCheckpoint(
            revision.name,
            Path(f"{self._repository}@{revision.name}"),
            files,
            partial(self._read, revision),
            others,
        )

    def _shards_in(self, title: str, index: Path) -> list[str]:
        try:
            places = dict(json.loads(index.read_bytes())["weight_map"])
        except (ValueError, LookupError, TypeError):
            raise FormatError(f"{title}: its {index.name} does not list the shards.") from None
        return sorted({places[name] for name in self._wanted(list(places))})

    def _wanted(self, names: list[str]) -> list[str]:
        if not self._include:
            return names
        for pattern in self._include:
            if not fnmatch.filter(names, pattern):
                raise NotFoundError(
                    f"{self._title}: no tensor matches {pattern!r}. It has: {text.listing(names)}."
                )
        return [name for name in names if any(fnmatch.fnmatch(name, one) for one in self._include)]

    def _read(self, revision: Revision, files: Sequence[Path]) -> Checkpoint:
        is_pickled = files[0].suffix == ".bin"
        about: dict[str, Any] = {"revision": revision.name, "commit": revision.commit}
        if self._include:
            tensors: dict[str, Any] = {}
            for path in files:
                tensors |= (
                    torch_files.load(path, lazily=True) if is_pickled else safetensors.read(path)[0]
                )
            names = sorted(self._wanted(list(tensors)), key=arrays.natural_order)
            walk = Walk(str(files[0]), {name: tensors[name] for name in names})
            found, about["include"] = Checkpoint(walk.bindings, walk.shape), self._include
        else:
            found = (pytorch.read_torch if is_pickled else arrays.read_safetensors)(files)
        metadata = {**found.metadata, "repository": self._repository, **about}
        return replace(found, metadata=metadata, progress=Progress(step=revision.step))

    def _patiently(self, request: Callable[[], T]) -> T:
        """Make a request, and make it again while the Hub is busy or limits the rate."""
        for wait in (*_WAITS, None):
            try:
                return request()
            except Exception as error:  # the client's HTTP library has errors of its own
                # A failed download comes as a missing file, with the Hub's answer as its cause.
                answers = (getattr(one, "response", None) for one in (error, error.__cause__))
                answer = next((one for one in answers if one is not None), None)
                if wait is None or answer is None or answer.status_code not in _PASSING:
                    raise StorageError(
                        f"{self._title}: {text.first_line(error)} What was imported stays; run "
                        "this again to go on."
                    ) from error
                asked = answer.headers.get("Retry-After", "")
                time.sleep(min(int(asked), _WAITS[-1]) if asked.isdecimal() else wait)
        raise AssertionError


@contextlib.contextmanager
def _folder_for(adder: Adder, commit: str) -> Iterator[str]:
    """Yield a folder for one revision's files, and remove it afterwards.

    It is named after the archive's id and group, of which this process is the only writer. So what
    it finds there is of an import that was killed, and is used again if it is of this commit.
    """
    history = adder.opened.history
    location, mark = history.location, group_mark(history.group.key)
    start = (
        os.path.join(tempfile.gettempdir(), "trajstore") if location.is_url else location.address
    )
    top = f"{start}.download-{history.archive.id[:8]}-{mark}"
    own = re.sub(r"\W", "", commit)
    try:
        with os_errors(top, "download into it"):
            os.makedirs(top, 0o700, exist_ok=True)
            for name in set(os.listdir(top)) - {own}:
                shutil.rmtree(os.path.join(top, name))
        yield os.path.join(top, own)
    finally:
        shutil.rmtree(top, ignore_errors=True)
