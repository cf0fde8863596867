"""Recording under DeepSpeed, whose optimizer's state stays with its own checkpoints."""

import sys
from dataclasses import replace
from typing import Any

from trajstore._base import nesting
from trajstore._frameworks.torch.distributed import zero
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._history.stored import StoredFrame
from trajstore._trainers.options import Options
from trajstore.errors import UsageError

NOTICE = (
    "under DeepSpeed only the weights are stored. The optimizer's state stays with DeepSpeed's own "
    "checkpoints, so keep saving those, and resume from them."
)


def is_in(title: str, source: Any) -> bool:
    if "deepspeed" not in sys.modules:
        return False
    receivers = (one.of for one in Walk(title, source, is_target=True).receivers)
    return any(zero.manages(one.module) for one in receivers if isinstance(one, TorchModule))


def without_state(title: str, options: Options, *, resumes: bool) -> Options:
    """Return the options for a run under DeepSpeed, or raise if it needs training state."""
    if resumes or options.state:
        what = "resume from this archive" if resumes else "take `state`"
        raise UsageError(f"{title}: this run cannot {what}: {NOTICE}")
    return replace(options, keep_states=0)


def has_logged(frame: StoredFrame) -> bool:
    nodes = nesting.nodes(frame.schema.tree)
    return any(isinstance(node, dict) and node.get("deepspeed") for _, node in nodes)
