"""The names of the tensors that Keras adds to a layer for LoRA and for quantization."""

import re

from trajstore._base.types import TensorSpec

KERNELS = ("kernel", "embeddings", "reverse_embeddings")
FACTORS = {kernel: (f"lora_{kernel}_a", f"lora_{kernel}_b") for kernel in KERNELS}
SCALES = {
    *(f"{kernel}_{part}" for kernel in KERNELS for part in ("scale", "zero")),
    *("zero_point", "g_idx", "inputs_scale", "outputs_grad_scale"),
    *(f"{of}_amax_history" for of in ("inputs", "kernel", "outputs_grad")),
}
ADDED = SCALES.union(*FACTORS.values())


def own_name(spec: TensorSpec) -> str:
    """Return a tensor's name within its layer, such as "kernel", without any "#2" suffix."""
    return re.sub(r"#\d+$", "", spec.name.rpartition("/")[2])
