"""Set up a real vLLM server for x86 CPUs, for the tests. Prints the path of its `vllm` command.

vLLM publishes no CPU wheel, and its own CPU build fetches oneDNN. So this takes the Python code from its wheel and
compiles the AVX2 kernels, without oneDNN, from its source archive. It needs g++ 12 or later. The result is cached,
and takes head sizes of 32, 48 and 64 only.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VERSION = "0.33.0"
GPU_ONLY = re.compile(
    r"torch|PyNvVideoCodec|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming"
)
FLAGS = "-std=gnu++20 -O1 -fPIC -fopenmp -w -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3"
# Attention is compiled for each head size and cache type. The tiny checkpoints need a seventh of those.
FEW_ATTENTION_KERNELS = """
import generate_cpu_attn_dispatch as dispatch
dispatch.HEAD_DIMS_32, dispatch.HEAD_DIMS_16, dispatch.ISA_FOR_FP8 = [32, 64], [48], []
dispatch.main()
"""


def cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    versions = f"vllm{VERSION}-torch{importlib.metadata.version('torch')}-py{sysconfig.get_python_version()}"
    return cache / "tapetum" / versions


def command() -> Path | None:
    """The cached server's command, if it has been set up."""
    folder = cache_folder()
    if not (folder / "complete").exists():
        return None
    borrow_torch(folder)
    return folder / "bin" / "vllm"


def packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def borrow_torch(folder: Path) -> None:
    """torch is several gigabytes, so the server uses this environment's. Its own packages come first."""
    (packages(folder) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


def run(*arguments: object, **options: object) -> None:
    subprocess.run(list(map(str, arguments)), check=True, stdout=sys.stderr, **options)


def pip(folder: Path, *arguments: object, **options: object) -> None:
    run(folder / "bin" / "python", "-m", "pip", "-q", *arguments, **options)


def install_python_code(folder: Path) -> None:
    pip(folder, "install", "--no-deps", "--no-compile", f"vllm=={VERSION}")
    (vllm,) = importlib.metadata.distributions(name="vllm", path=[str(packages(folder))])
    needed = [line for line in vllm.requires if "extra ==" not in line and not GPU_ONLY.match(line)]
    pip(folder, "install", "--no-compile", "--no-warn-conflicts", *needed)


def fetch_source(folder: Path, scratch: Path) -> Path:
    """pip reads an archive's metadata even to download it, which takes vLLM's build tools."""
    pip(folder, "install", "setuptools>=77,<81", "setuptools-scm", "setuptools-rust", "wheel", "regex")
    environment = {**os.environ, "VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": VERSION}
    only_source = ["--no-deps", "--no-binary", "vllm", "--no-build-isolation"]
    pip(folder, "download", *only_source, "-d", scratch, f"vllm=={VERSION}", env=environment)
    with tarfile.open(scratch / f"vllm-{VERSION}.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    return scratch / f"vllm-{VERSION}"


def compile_file(source: Path, name: str, suffix: str = ".o") -> Path:
    from torch.utils.cpp_extension import include_paths

    flags = [f"-I{path}" for path in (source / "csrc", *include_paths(), sysconfig.get_path("include"))]
    if not name.endswith("torch_bindings.cpp"):  # without these the bindings leave oneDNN's operators out
        flags += ["-mavx2", "-mf16c", *["-include", source / "common.h"] * (suffix == ".o")]
    compiled = source / (name + suffix)
    run("g++", *FLAGS.split(), "-DTORCH_EXTENSION_NAME=_C", *flags, "-c", source / name, "-o", compiled)
    return compiled


def is_quick(name: str) -> bool:
    return not name.endswith(("cpu_attn.cpp", "torch_bindings.cpp"))


def set_up(folder: Path, scratch: Path) -> None:
    from torch.utils.cpp_extension import library_paths

    venv.create(folder, clear=True, with_pip=True)
    borrow_torch(folder)
    source = fetch_source(folder, scratch)
    run(sys.executable, "-c", FEW_ATTENTION_KERNELS, cwd=source / "csrc" / "cpu")
    listed = re.search(r"set\(VLLM_EXT_SRC_AVX2(.*?)\)", (source / "cmake" / "cpu_extension.cmake").read_text(), re.S)
    names = [name for name in re.findall(r'"(.+?)"', listed[1]) if "dnnl" not in name]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        installed = pool.submit(install_python_code, folder)
        (source / "common.h").write_text("#include <torch/all.h>\n")  # parsing it is most of each file's time
        compile_file(source, "common.h", ".gch")
        objects = list(pool.map(lambda name: compile_file(source, name), sorted(names, key=is_quick)))
        installed.result()
    library = packages(folder) / "vllm" / "_C_AVX2.abi3.so"
    libraries = [*(f"-L{path}" for path in library_paths()), "-ltorch", "-ltorch_cpu", "-lc10"]
    run("g++", "-shared", "-fopenmp", *objects, *libraries, "-o", library)
    for name in ("_C.abi3.so", "_C_AVX512.abi3.so"):  # vLLM picks the name by the CPU that it finds
        shutil.copy(library, library.with_name(name))
    (folder / "complete").touch()


if __name__ == "__main__":
    if command() is None:
        with tempfile.TemporaryDirectory() as temporary:
            set_up(cache_folder(), Path(temporary))
    print(command())
