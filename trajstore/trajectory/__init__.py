"""Reading and writing a training history. Only the names in `__all__` are public."""

from trajstore.trajectory.trajectory import Trajectory, all_layers

__all__ = ["Trajectory", "all_layers"]
