"""Spares g++ from reading Python's and NumPy's headers anew for each of PyTensor's modules."""

import subprocess

import pytensor
from pytensor.link.c.cmodule import GCC_compiler, std_include_dirs

NAME = "precompiled.h"
# What the modules start with.
HEADERS = ["Python.h", "math.h", "numpy/arrayobject.h", "numpy/arrayscalars.h", "numpy/npy_math.h"]
HEADERS += ["vector", "algorithm"]


def build(folder):
    """Ops differ in their flags. g++ takes the version that fits, or else the text."""
    header, versions = folder / NAME, folder / f"{NAME}.gch"
    header.write_text("".join(f"#include <{name}>\n" for name in HEADERS))
    versions.mkdir()
    command = [pytensor.config.cxx, *GCC_compiler.compile_args(), "-x", "c++-header", header]
    command += [f"-I{x}" for x in std_include_dirs()]
    for flag in ("-fmath-errno", "-fno-math-errno"):
        subprocess.run([*command, flag, "-o", versions / flag], check=True)
