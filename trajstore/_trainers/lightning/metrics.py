"""Lightning's metrics: which belong to this step, and what its checkpoints lack of them."""

from collections.abc import Iterable
from typing import Any

from trajstore._base.containers import map_leaves
from trajstore._frameworks.logs import numbers


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._evaluated_at: int | None = None
        self._restored: dict[str, Any] = {}
        self._sums: dict[str, Any] = {}  # of the batches before a resume

    def evaluated(self) -> None:
        self._evaluated_at = self._trainer.global_step

    def fresh(self, within_epoch: bool) -> dict[str, float]:
        """Return this step's metrics. Lightning goes on showing each last value, however old."""
        found = self._trainer.callback_metrics
        stale = {name for name, value in self._restored.items() if found.get(name) is value}
        if self._evaluated_at != self._trainer.global_step:
            stale |= _names(self._loop.val_loop._results.values())
        if within_epoch:
            results = self._loop._results.values()
            stale |= _names(one for one in results if not one.meta.on_step)
            stale |= {f"{one.meta.name}_epoch" for one in results}
        return numbers({name: one for name, one in found.items() if name not in stale})

    def state(self, within_epoch: bool) -> dict[str, Any]:
        shown, results = dict(self._trainer.callback_metrics), self._loop.val_loop._results
        logged = _names([*results.values(), *self._loop._results.values()])
        logged |= {f"{name}_step" for name in logged}
        logged |= {name for name, value in self._restored.items() if shown.get(name) is value}
        found: dict[str, Any] = {"shown": shown, "logged": sorted(logged)}
        if within_epoch:
            found["sums"] = {
                key: (one.value, getattr(one, "cumulated_batch_size", None))
                for key, one in self._loop._results.items()
                if one.is_tensor and one.meta.on_epoch and not one.has_reset
            }
            found["objects"] = {
                name: (one._update_count, one.metric_state) for name, one in self._objects().items()
            }
        return found

    def _objects(self) -> dict[str, Any]:
        """Find the module's torchmetrics objects, by name."""
        modules = self._trainer.lightning_module.named_modules()
        return {name: one for name, one in modules if hasattr(type(one), "metric_state")}

    def restore(self, state: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device

        def placed(value: Any) -> Any:
            return map_leaves(
                lambda one: one.to(device) if hasattr(one, "to") else one, value, (list,)
            )

        # A scheduler or a callback may look at them before the next evaluation.
        shown = {name: placed(value) for name, value in state["shown"].items()}
        self._trainer.callback_metrics.update(shown)
        # The rest were put there by callbacks, and hold until those put others.
        self._restored = {name: shown[name] for name in shown.keys() & state["logged"]}
        self._sums = {key: placed(list(pair)) for key, pair in state.get("sums", {}).items()}
        for name, metric in self._objects().items():
            if name in state.get("objects", ()):
                metric._update_count, parts = state["objects"][name]
                for part, value in parts.items():
                    setattr(metric, part, placed(value))

    def add_earlier_batches(self) -> None:
        """Add the sums from before a resume. Call this after a batch, which creates the metrics."""
        for key in self._sums.keys() & self._loop._results.keys() if self._sums else ():
            (value, size), own = self._sums.pop(key), self._loop._results[key]
            is_extreme = own.meta.is_max_reduction or own.meta.is_min_reduction
            own.value = own.meta.reduce_fx(own.value, value) if is_extreme else value + own.value
            if size is not None:
                own.cumulated_batch_size = size + own.cumulated_batch_size


def _names(results: Iterable[Any]) -> set[str]:
    found = set()
    for meta in (one.meta for one in results):
        has_number = meta.add_dataloader_idx and meta.dataloader_idx is not None
        suffix = f"/dataloader_idx_{meta.dataloader_idx}" if has_number else ""
        found |= {f"{meta.name}{end}{suffix}" for end in ("", "_epoch")}
    return found
