"""All that differs between operating systems."""

import os
from collections.abc import Callable


def after_fork(action: Callable[[], None]) -> None:
    """Have it called in each child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
