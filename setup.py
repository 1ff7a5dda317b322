"""Builds the op's two libraries. Everything else is in pyproject.toml.

They use LibTorch's stable ABI and no Python API, so one build serves every Python and torch 2.11 or later.
They are separate because a library linked to libtorch_cuda cannot load beside a CPU-only torch.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("src/rfcn3000/ops/csrc")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
FLAGS = ["-std=c++20", "-O3", "-DTORCH_TARGET_VERSION=0x020B000000000000"]
CUDA_ARCHITECTURES = (75, 80, 86, 90, 100, 120)


def find_nvcc() -> str | None:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc") or shutil.which("nvcc", path=home / "bin")


def get_architecture_flags(nvcc: str) -> list[str]:
    """Machine code for each GPU that this nvcc knows, and PTX for later ones."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    numbers = [number for number in CUDA_ARCHITECTURES if f"sm_{number}" in known]
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [*flags, f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}"]


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        if not ext.name.endswith("_cuda"):
            return super().build_extension(ext)
        # torch's CUDAExtension needs a GPU or an architecture list, and misplaces CUDA when nvcc is a script.
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        nvcc = find_nvcc()
        # Torch's symbols are found at load time, so this also builds beside a CPU-only torch.
        linked = ["-ltorch_cuda"] if (TORCH / "lib/libtorch_cuda.so").exists() else []
        command = [nvcc, *FLAGS, *get_architecture_flags(nvcc), *ext.sources, "-o", target, "-DUSE_CUDA", "-shared"]
        command += ["--threads=0", "-cudart=static", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        try:
            subprocess.check_call([*command, f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}", "-ltorch_cpu", *linked])
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(error) from error


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def create_extension(device: str, *sources: str) -> Extension:
    return Extension(
        f"rfcn3000.ops._{device}",
        [str(SOURCES / source) for source in sources],
        depends=[str(header) for header in SOURCES.glob("*.*h")],
        include_dirs=[str(TORCH / "include")],
        library_dirs=[str(TORCH / "lib")],
        libraries=["torch_cpu"],
        extra_compile_args=[*FLAGS, "-g0", "-fvisibility=hidden", "-fno-trapping-math", "-fopenmp-simd"],
        optional=True,  # Without it, that device runs the reference.
    )


# They need GCC's vector types.
libraries = [] if sys.platform == "win32" else [create_extension("cpu", "cpu.cpp", "int8_block.cpp", "nms.cpp")]
if libraries and find_nvcc():
    libraries.append(create_extension("cuda", "cuda.cu", "nms.cu"))
setup(ext_modules=libraries, cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel})
