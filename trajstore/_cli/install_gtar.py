"""Build the gtar package, which writing .zip, .sqlite and directories needs.

A plain `pip install gtar` does not import under NumPy 2. This takes a C++ compiler and a minute.
"""

import argparse

from trajstore._formats.gtar import gtar_package


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--optimize", action="store_true", help="a faster gtar, which takes minutes to compile"
    )


def run(arguments: argparse.Namespace) -> None:
    gtar_package.install(arguments.optimize)
    print(f"gtar {gtar_package.RELEASE} is installed.")
