"""The compiled kernel, which is None where there was no compiler to build it."""

from types import ModuleType

from trajstore._base import text

kernel: ModuleType | None
try:
    from trajstore._formats.codec.native import _kernel as kernel
except ImportError:
    kernel = None

_LARGE_BYTES = 16 << 20
_has_warned = False


def describe() -> str:
    return f"compiled codec, {kernel.use()}" if kernel else "NumPy codec, no compiled one"


def warn_if_slow(title: str, size: int) -> None:
    """Warn, once per process, if a large frame of `size` bytes is coded without the kernel."""
    global _has_warned
    if not kernel and size >= _LARGE_BYTES and not _has_warned:
        _has_warned = True
        text.warn(
            f"{title}: trajstore has no compiled codec here, so frames of this size are many times "
            "slower. Install it again from a wheel, or where there is a C compiler."
        )
