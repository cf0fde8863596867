"""Comparing a fit that is beginning with a stored one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trajstore._base.cached import cached
from trajstore._history import earlier_runs
from trajstore._history.history import History
from trajstore._trainers import runs
from trajstore._trainers.counts import counts_at, is_after_training, stored_counts
from trajstore._trainers.keras import stored_fits
from trajstore._trainers.keras.identity import DIGEST_OF_DATA
from trajstore._trainers.keras.stored_fits import FitSetup, StoredFit
from trajstore._trainers.setups import run_setup, settings
from trajstore._trainers.setups.run_setup import Changes, differences


@dataclass(frozen=True)
class BeginningFit:
    """A fit that is beginning."""

    model: Any
    setup: FitSetup
    epochs: int
    digest: Callable[[], int | None]  # of the model's weights
    was_interrupted: bool = False  # this very model was, in this process


class Candidate:
    """A stored fit, as one that the beginning fit may be."""

    def __init__(
        self, history: History, fit: StoredFit, is_newest: bool, request: BeginningFit
    ) -> None:
        self.history, self.fit, self._is_newest, self._request = history, fit, is_newest, request
        last = fit.frames[-1]
        self.outcome = stored_fits.outcome(history, last)
        counts = stored_counts(history) if is_newest else counts_at(last.info)
        if self.outcome is not None:
            self.has_ended, self.stopped = True, bool(self.outcome.get("stopped"))
        else:
            self.has_ended = not fit.keeps_outcome and (
                not is_newest or counts.finished > fit.number
            )
            self.stopped = counts.stopped == fit.number + 1
        wants_more = request.epochs > fit.epochs and not self.stopped
        self.is_complete = self.has_ended and not (wants_more and is_newest)
        self.is_unfinished = is_newest and not self.has_ended

    @cached
    def has_its_weights(self) -> bool:
        """Whether the model comes from this fit, as when the script loads its last frame first."""
        if self._request.was_interrupted and not self.has_ended:
            return True
        trained = filter(is_after_training, self.fit.infos)
        return self._request.digest() in {digest for info in trained for digest in info.digests}

    @cached
    def changes(self) -> Changes:
        old, new = self.fit.setup, self._request.setup
        found = self._changes_of_start(old, new)
        if not (self._request.was_interrupted and not self.has_ended and not new.trial):
            found.certain[:0] = differences(old.model, new.model).values()
        for name, sentence in differences(old.compiled, new.compiled).items():
            is_rate = name.endswith("learning_rate")
            is_plain = [isinstance(one.compiled[name], float) for one in (old, new)]
            # A state holds neither a loss nor a schedule, so a change of those takes effect.
            if name.startswith("loss") or (is_rate and not any(is_plain)):
                found.effective.append(sentence)
                found.values[name] = new.compiled[name]
            elif not (is_rate and all(is_plain) and self._explains_rate(new.compiled[name])):
                found.certain.append(sentence)
        for name, sentence in differences(old.data, new.data).items():
            found.effective.append(sentence)
            found.values[name] = new.data[name]
        for name, sentence in differences(old.seed_and_data, new.seed_and_data).items():
            if name == settings.SEED or (name == DIGEST_OF_DATA and old.start is None):
                found.possible.append(sentence)
                found.values[name] = new.seed_and_data[name]
        return found

    def _changes_of_start(self, old: FitSetup, new: FitSetup) -> Changes:
        if old.start is None or new.start is None:
            return Changes()
        found = run_setup.compare(old.start, new.start)
        but_weights = run_setup.compare(old.start, replace(new.start, weights={}))
        return but_weights if found != but_weights and self.has_its_weights else found

    def _explains_rate(self, rate: float) -> bool:
        """Whether a model has another learning rate only because it comes from this fit."""
        last = self.fit.frames[-1].info.metrics.get("learning_rate")
        return (not self.has_ended or last in (None, rate)) and self.has_its_weights

    def objections(self, others: Sequence["Candidate"]) -> list[str]:
        """List what makes the beginning fit another than this one. `others` are all stored fits."""
        found, done, epochs = list(self.changes.certain), self.fit.epochs, self._request.epochs
        if not self.has_ended:
            later = [] if self._is_newest else ["it was not finished, and other fits followed it"]
            return found + later
        if self.is_complete:
            found += self.changes.effective
            # An unseeded script that was stopped in a later fit must still get there.
            uncertain = [*self.changes.possible, *self.changes.noted]
            if uncertain and not self._leads_to_an_unfinished_fit(others):
                found += uncertain
        cannot_go_on = not (self._is_newest or self.stopped) and self.fit.keeps_outcome
        if epochs < done or (epochs > done > 0 and cannot_go_on):
            found.append(f"epochs was {done} and is {epochs}")
        return found

    def _leads_to_an_unfinished_fit(self, others: Sequence["Candidate"]) -> bool:
        numbers = {self.fit.number}
        for other in sorted(others, key=lambda one: one.fit.number):
            if other.fit.setup.after in numbers:
                if other.is_unfinished:
                    return True
                numbers.add(other.fit.number)
        if earlier_runs.is_set_aside(self.history.group_name) or self.changes.noted:
            return False
        return any(
            Candidate(later, fit, True, self._request).is_unfinished
            for later in runs.begun_after(self.history)
            for fit in stored_fits.stored_fits(later)[-1:]
        )

    def setup_from_now_on(self) -> FitSetup:
        """Return the stored setup with the changes that the resumed fit goes on with."""
        old, new, values = self.fit.setup, self._request.setup, self.changes.values
        compiled = {**old.compiled, **{k: new.compiled[k] for k in values if k in new.compiled}}
        assert new.start
        # A model that has been trained tells nothing of the weights that the fit began with.
        first = old.start or replace(new.start, weights={}, random=None)
        start = first.continued_as(replace(new.start, weights={}), values)
        return replace(
            old, compiled=compiled, data=new.data, seed_and_data=new.seed_and_data, start=start
        )
