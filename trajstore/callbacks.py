"""The Keras callbacks. Importing this module imports Keras."""

from trajstore._trainers.keras.gtar_logger import GTARLogger
from trajstore._trainers.keras.logger import Logger

__all__ = ["GTARLogger", "Logger"]
