"""The codecs' numbers, and how codec 5 sees each type of float."""

import functools

RAW, LOSSLESS, BOUNDED, MODELLED = 2, 3, 4, 5
SPARSE = 9  # the first byte of a modelled chunk that lists its changes
CHUNK_BYTES = 512 << 10

# As in kernel.h. The first two are floats of one byte, by their number of exponent bits.
E4, E5, F16, BF16, F32, F64, NO_FLOAT = range(7)
ITEM_SIZES = (1, 1, 2, 2, 4, 8)
_KINDS = {"float16": F16, "bfloat16": BF16, "float32": F32, "float64": F64}
_KINDS |= {"complex64": F32, "complex128": F64}


@functools.lru_cache(maxsize=256)
def kind_of(dtype: str) -> int | None:
    """Return the kernel's number for a float or complex dtype, or None for any other."""
    if dtype.startswith(("float4_", "float6_", "float8_")):
        return E5 if dtype.startswith("float8_e5") else E4
    return _KINDS.get(dtype)
