"""Builds the compiled codec. Without a compiler the install goes on, and NumPy stands in."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The stable ABI has had buffers since 3.11, and leaves out builds without the GIL.
IS_STABLE = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
# A fused multiply-add rounds once where other processors round twice, and so gives other bytes.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            extension.extra_compile_args = ["/O2", "/std:c11", "/fp:precise"]
        else:
            extension.extra_compile_args, extension.libraries = FLAGS, ["m"]
        super().build_extension(extension)


kernel = Extension(
    "trajstore._formats.codec.native._kernel",
    sorted(glob("trajstore/_formats/codec/native/*.c")),
    depends=sorted(glob("trajstore/_formats/codec/native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_STABLE else [],
    py_limited_api=IS_STABLE,
    optional=True,
)
setup(
    ext_modules=[kernel],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {},
)
