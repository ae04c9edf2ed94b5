"""Builds the native module. docs/building.md describes the environment variables read here."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

X86 = platform.machine() == "x86_64"
SANITIZE = os.environ.get("MKLDNN_BN_SANITIZE") == "1"
PORTABLE16 = os.environ.get("MKLDNN_BN_PORTABLE16") == "1"
THIS_CPU = os.environ.get("MKLDNN_BN_THIS_CPU") == "1"
PRIVATE_SONAME = "libdnnl_mkldnn_bn.so.3"
KERNELS = sorted(map(str, Path("src").rglob("kernels.cpp")), reverse=True)
# pybind11 costs each file ten seconds, so the binding's are compiled as one.
BINDING = sorted(map(str, Path("src/python").glob("*.cpp")))

COMPILE_FLAGS = [
    "-std=c++17",
    "-Isrc",
    "-O2",
    "-g0",
    "-fopenmp",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",  # or no loop with a condition is vectorised
    "-Wall",
    "-Wextra",
    "-Wno-psabi",
    # GCC 12 warns about its own AVX-512 headers.
    "-Wno-uninitialized",
]
LINK_FLAGS = ["-fopenmp", "-Wl,--push-state,--no-as-needed,-l:libdl.so.2,--pop-state"]
if SANITIZE:
    SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # We call torch's allocator through our own declaration of its class.
    SANITIZERS.append("-fno-sanitize=vptr")
    COMPILE_FLAGS += [*SANITIZERS, "-O1", "-g1", "-UNDEBUG"]
    LINK_FLAGS += SANITIZERS

if SANITIZE:
    # Checks that are calls, and only one for each access, compile seven times as fast.
    KERNEL_FLAGS = [
        "--param=asan-instrumentation-with-call-threshold=0",
        "-fno-sanitize=pointer-overflow,null,alignment,object-size",
        "-fno-sanitize-address-use-after-scope",
    ]
else:
    # Takes the tests of a call's options out of the kernels' inner loops.
    KERNEL_FLAGS = ["-funswitch-loops", "--param=max-unswitch-insns=200"]

# Each build of the kernels: bytes per vector, and the flags that only it may have.
AVX2 = [*KERNEL_FLAGS, "-mavx2", "-mfma", "-mf16c"]
ISAS: dict[str, tuple[int, list[str]]] = {"baseline": (16, KERNEL_FLAGS)}
if X86:
    ISAS["avx2"] = (32, AVX2)
    if THIS_CPU and "avx512f" not in Path("/proc/cpuinfo").read_text():
        COMPILE_FLAGS.append("-DMKLDNN_BN_WITHOUT_AVX512")
    else:
        ISAS["avx512"] = (64, [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"])
    if not SANITIZE:  # no server lacks AVX2, and without the flags this compiles twice as fast
        ISAS["baseline"] = (16, [])
if PORTABLE16:
    ISAS = {"portable16": (64, ["-O1"]), **ISAS}
    COMPILE_FLAGS.append("-DMKLDNN_BN_PORTABLE16")


@dataclass
class OneDnn:
    include: Path
    library: Path
    # None for a library that stays where it is; otherwise the licences to bundle with it.
    licences: list[Path] | None


def installed_files(distribution: str, *names: str) -> list[Path]:
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        files = []
    found = {
        file.name: Path(file.locate()).resolve() for file in files if "oneapi" not in file.parts
    }
    if not all(name in found and found[name].exists() for name in names):
        sys.exit(
            f"oneDNN was not found: {distribution} is not installed. Build with isolation (plain "
            "`pip install .`), install onednn-devel-cpu-gomp==2023.2.0, or set DNNL_ROOT."
        )
    return [found[name] for name in names]


def find_onednn() -> OneDnn | None:
    if root := os.environ.get("DNNL_ROOT"):
        prefix = Path(root).resolve()
        libraries = sorted([*prefix.glob("lib*/libdnnl.so.3"), *prefix.glob("lib/*/libdnnl.so.3")])
        config = prefix / "include/oneapi/dnnl/dnnl_config.h"
        if not libraries or not config.exists():
            sys.exit(
                f"DNNL_ROOT={root} must hold oneDNN 3.x: include/oneapi/dnnl, lib/libdnnl.so.3"
            )
        return OneDnn(prefix / "include", libraries[0], None)
    if not X86:
        return None
    (header,) = installed_files("onednn-devel-cpu-gomp", "dnnl.hpp")
    library, *licences = installed_files(
        "onednn-cpu-gomp", "libdnnl.so.3", "LICENSE", "THIRD-PARTY-PROGRAMS"
    )
    return OneDnn(header.parent, library, licences)


def bundle(library: Path, licences: list[Path], folder: Path) -> Path:
    """Copies oneDNN under a soname of our own, so that it cannot be mistaken for another copy."""
    copy = folder / PRIVATE_SONAME
    shutil.copy(library, copy)
    patchelf = shutil.which("patchelf") or str(Path(sys.executable).with_name("patchelf"))
    subprocess.run([patchelf, "--set-soname", PRIVATE_SONAME, str(copy)], check=True)
    for licence in licences:
        shutil.copy(licence, folder / f"oneDNN-{licence.name}")
    return copy


def kernel_flags(source: str, isa: str) -> list[str]:
    size, flags = ISAS[isa]
    if isa == "portable16" and "/norm/" in source:  # inlined, its many variants take minutes
        flags = [*flags, "-fno-inline"]
    return [f"-DMKLDNN_BN_KERNELS={isa}_kernels", f"-DMKLDNN_BN_VECTOR_BYTES={size}", *flags]


def is_current(compiled: Path) -> bool:
    """Whether it is newer than each file that the compiler listed as read for it."""
    listing = compiled.with_suffix(".d")
    if not (compiled.exists() and listing.exists()):
        return False
    read = map(Path, listing.read_text().replace("\\\n", " ").partition(": ")[2].split())
    return all(each.exists() and each.stat().st_mtime < compiled.stat().st_mtime for each in read)


class BuildNative(build_ext):
    """Compiles in parallel, and the kernels once per instruction set."""

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        includes = ["-isystem", pybind11.get_include()]
        link = list(LINK_FLAGS)
        onednn = find_onednn()
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(target.parent / "lib", ignore_errors=True)
        (target.parent / "lib").mkdir()
        (notice,) = (f for f in metadata.files("pybind11") or [] if f.name == "LICENSE")
        (target.parent / "lib/pybind11-LICENSE").write_text(notice.read_text())
        if onednn is None:
            print(f"mkldnn_bn: no oneDNN for {platform.machine()}; building the simd engine alone")
        else:
            # Searched before any -I in CXXFLAGS, where a conda environment puts its own oneDNN.
            includes += ["-iquote", str(onednn.include)]
            if onednn.licences is None:
                link += [str(onednn.library), f"-Wl,-rpath,{onednn.library.parent}"]
            else:
                copy = bundle(onednn.library, onednn.licences, target.parent / "lib")
                link += [str(copy), "-Wl,-rpath,$ORIGIN/lib"]

        # The binding and the kernels take longest. They come first, so the cores finish together.
        jobs = [(BINDING[0], "common", includes + [f"-include{name}" for name in BINDING[1:]])]
        jobs += [(source, isa, kernel_flags(source, isa)) for source in KERNELS for isa in ISAS]
        for source in map(str, ext.sources):
            in_onednn, stand_in = "/onednn/" in source, source.endswith("absent.cpp")
            if source not in KERNELS + BINDING and (not in_onednn or stand_in == (onednn is None)):
                jobs.append((source, "common", includes))

        def compile_one(job: tuple[str, str, list[str]]) -> str:
            source, folder, flags = job
            flags = [*COMPILE_FLAGS, *flags, "-MMD"]
            objects = os.environ.get("MKLDNN_BN_OBJECTS") or str(self.build_temp)
            command = repr([self.compiler.compiler_so, self.compiler.include_dirs, flags])
            folder = os.path.join(objects, f"{folder}-{zlib.crc32(command.encode()):08x}")
            (result,) = self.compiler.object_filenames([source], output_dir=folder)
            if not is_current(Path(result)):
                self.compiler.compile([source], output_dir=folder, extra_postargs=flags)
            return str(result)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, jobs))
        # An interpreter built with a run path passes it on, and it would end up in the wheel.
        for name in ("linker_so", "linker_so_cxx"):
            command = getattr(self.compiler, name, [])
            setattr(self.compiler, name, [arg for arg in command if "-rpath" not in arg])
        target.unlink(missing_ok=True)
        self.compiler.link_shared_object(
            objects, str(target), extra_postargs=link, target_lang="c++"
        )

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        bundled = Path(self.build_lib, "mkldnn_bn", "lib")
        shutil.rmtree("mkldnn_bn/lib", ignore_errors=True)
        if bundled.exists():
            shutil.copytree(bundled, "mkldnn_bn/lib")


setup(
    ext_modules=[Extension("mkldnn_bn._C", sorted(map(str, Path("src").rglob("*.cpp"))))],
    cmdclass={"build_ext": BuildNative},
)
