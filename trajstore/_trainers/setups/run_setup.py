"""What tells one run from another, and what has changed between two of them."""

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from trajstore import _secrets
from trajstore._trainers.setups import weights
from trajstore._trainers.setups.data import Sketch
from trajstore._trainers.setups.weights import Samples

TRAINING_DATA = "the training data"
# A split that is drawn anew, and then filtered or packed, has about the same length.
SIMILAR_LENGTH = 0.1


@dataclass(frozen=True)
class RunSetup:
    """Each of the first four parts maps a name for people to a JSON value."""

    model: Mapping[str, Any] = field(default_factory=dict)  # with other values it is another one
    overridden: Mapping[str, Any] = field(default_factory=dict)  # a stored state replaces these
    settings: Mapping[str, Any] = field(default_factory=dict)  # a change of these takes effect
    notes: Mapping[str, Any] = field(default_factory=dict)  # these may or may not affect training
    data: Mapping[str, Sketch] = field(default_factory=dict)
    weights: Samples = field(default_factory=dict)
    # A digest of the random state that the model was drawn from. It recurs if the script is seeded.
    random: str | None = None
    numpy_random: str | None = None  # likewise NumPy's, which splits data, if it has been used
    ranks: int = 1
    changed: Mapping[str, Any] = field(default_factory=dict)  # by resumes so far: the new values
    run: str = field(default_factory=lambda: os.urandom(8).hex())

    def to_text(self) -> str:
        return json.dumps(_secrets.masked(asdict(self)))

    @classmethod
    def from_text(cls, text: str) -> "RunSetup":
        stored = json.loads(text)
        return cls(**{one.name: stored[one.name] for one in fields(cls) if one.name in stored})

    def continued_as(self, new: "RunSetup", changed: Mapping[str, Any]) -> "RunSetup":
        """Return the setup of this run once a script with the `new` one has resumed it."""
        return replace(
            self,
            model={**new.model, **self.model},
            overridden={**new.overridden, **self.overridden},
            settings=new.settings,
            notes=new.notes,
            data=new.data,
            weights=self.weights or new.weights,
            changed={**self.changed, **changed},
        )


@dataclass
class Changes:
    """Sentences on what differs, by how sure it is that a script trains something else now."""

    certain: list[str] = field(default_factory=list)
    # Other data or weights, which an unchanged script gets too if it draws them without a seed.
    possible: list[str] = field(default_factory=list)
    effective: list[str] = field(default_factory=list)  # settings that training goes on with
    noted: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # what to record of them

    @property
    def uncertain(self) -> list[str]:
        return [*self.possible, *self.effective, *self.noted]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Describe each value that differs. A name that one side lacks is one that an upgrade added."""
    return {
        name: _sentence(name, old[name], new[name])
        for name in old
        if name in new and _differs(old[name], new[name])
    }


def _configs(old: Any, new: Any) -> list[Any]:
    """Return the configs of two Keras objects of one class; for any other values, nothing."""
    found = [one.get("config") for one in (old, new) if isinstance(one, dict)]
    are_configs = len(found) == 2 and all(isinstance(one, dict) for one in found)
    return found if are_configs and old.get("class_name") == new.get("class_name") else []


def _differs(old: Any, new: Any) -> bool:
    if _secrets.MASK in (old, new):
        return False
    if configs := _configs(old, new):
        return bool(differences(*configs))
    return old != new and json.dumps(old) != json.dumps(new)  # so that NaN equals itself


def _sentence(name: str, old: Any, new: Any) -> str:
    if configs := _configs(old, new):
        return f"{name} {next(iter(differences(*configs).values()))}"
    return f"{name} was {old!r:.60} and is {new!r:.60}"


def listed(sentences: list[str]) -> str:
    more = f"; and {len(sentences) - 5} more" if len(sentences) > 5 else ""
    return "; ".join(sentences[:5]) + more


def compare(old: RunSetup, new: RunSetup, *, trusts_data: bool = False) -> Changes:
    """Compare all but what is `overridden`. With `trusts_data`, other data is never certain."""
    changed = differences(old.settings, new.settings)
    changes = Changes(
        list(differences(old.model, new.model).values()),
        effective=list(changed.values()),
        noted=list(differences(old.notes, _secrets.masked(dict(new.notes))).values()),
        values={name: new.settings[name] for name in changed},
    )
    is_seeded = _is_seeded(old, new)
    _compare_weights(old.weights, new.weights, is_seeded, changes)
    if is_seeded and old.numpy_random != new.numpy_random:
        is_seeded = None
    for name in (name for name in old.data if name in new.data):
        if old.data[name] != new.data[name]:
            sentence, is_certain = _compare_data(name, old.data[name], new.data[name], is_seeded)
            is_certain &= name == TRAINING_DATA and old.ranks == new.ranks and not trusts_data
            (changes.certain if is_certain else changes.possible).append(sentence)
            changes.values[name] = sentence
    return changes


def _is_seeded(old: RunSetup, new: RunSetup) -> bool | None:
    """Whether the script draws the same random numbers each time; None if nothing tells."""
    if old.random and new.random:
        return old.random == new.random
    differing = weights.differing(old.weights, new.weights)
    return False if any(not new.weights[key]["is_loaded"] for key in differing) else None


def _compare_weights(old: Samples, new: Samples, is_seeded: bool | None, changes: Changes) -> None:
    if not (differing := weights.differing(old, new)):
        return
    loaded = [key for key in weights.comparable(old, new) if new[key]["is_loaded"]]
    other = [key for key in differing if key in loaded]
    # A script may draw a few loaded weights anew, as for a new head or a larger vocabulary.
    is_other_base = 2 * len(other) > len(loaded)
    suspect = differing if is_seeded else other or [k for k in differing if new[k]["is_frozen"]]
    sentence = "the model starts from other weights, such as {!r}".format
    if is_other_base or (is_seeded and weights.differing(old, new, by=0.1)):
        changes.certain.append(sentence((other or differing)[0]))
    elif suspect:
        changes.possible.append(sentence(suspect[0]))


def _compare_data(name: str, old: Sketch, new: Sketch, is_seeded: bool | None) -> tuple[str, bool]:
    """Say how two datasets differ, and whether an unchanged script cannot have given both."""
    was, now = old["length"], new["length"]
    if was != now:
        is_far = bool(was and now and abs(now - was) > SIMILAR_LENGTH * max(was, now))
        return f"the length of {name} was {was} and is {now}", is_far or bool(is_seeded)
    pairs = list(zip(old["examples"], new["examples"], strict=False))
    is_rounding = 20 * sum(first != second for first, second in pairs) < len(pairs)
    # Two shuffles or splits of this many examples are sure to share some of those sampled.
    can_overlap = was is not None and (len(pairs) == was or 8 * was <= len(pairs) ** 2)
    is_unrelated = can_overlap and set(old["examples"]).isdisjoint(new["examples"])
    is_explained = is_rounding or _is_shuffled(old["examples"], new["examples"])
    is_certain = is_unrelated if is_seeded is None else is_seeded and not is_explained
    return f"{name} has other values", is_certain


def _is_shuffled(old: list[int], new: list[int]) -> bool:
    """Whether the shared examples are in a random order, as no other fold's would be.

    A generator that was never seeded does that, even in a script that seeds all others.
    """
    places = {example: at for at, example in enumerate(old)}
    shared = [places[example] for example in dict.fromkeys(new) if example in places]
    steps_back = sum(second < first for first, second in itertools.pairwise(shared))
    return len(shared) > 3 and 4 * steps_back > len(shared)
