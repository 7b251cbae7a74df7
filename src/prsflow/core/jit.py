"""Compile kernels with numba, and cache their machine code on disk.

numba's public cache does not suffice. It is keyed by a kernel's own file, so a changed callee in another file
leaves stale machine code; its directory is a process-wide setting, which belongs to the user's notebook; and
loading from it imports the whole compiler, which costs each job 0.3 s. So its private classes are extended.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache, InTreeCacheLocator
from numba.core.codegen import get_host_cpu_features
from numba.core.runtime import rtsys

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_IMPORT = re.compile(rb"^\s*from prsflow([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def _iter_cache_roots() -> Iterator[Path]:
    yield Path(os.environ.get("NUMBA_CACHE_DIR") or _PACKAGE_DIRECTORY / "__pycache__")
    with suppress(RuntimeError):  # There may be no home directory.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prsflow"
    private_directory = Path(tempfile.gettempdir(), f"prsflow-{os.getuid()}")
    with suppress(OSError):
        private_directory.mkdir(mode=0o700, exist_ok=True)
        if private_directory.lstat().st_uid == os.getuid():  # Another user's files must not be run.
            yield private_directory


@cache
def _find_cache_directory() -> Path | None:
    """Return the first writable location, with a subdirectory per processor type and numba version.

    A cluster's nodes share the cache. In one directory, two node types that compile at the same time could
    store their machine code under the same name.
    """
    platform = hashlib.sha256(f"{numba.__version__} {get_host_cpu_features()}".encode()).hexdigest()[:12]
    for root in _iter_cache_roots():
        with suppress(OSError):
            directory = root / f"kernels-{platform}"
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory
    return None


@cache
def _read_module(path: Path) -> tuple[bytes, list[Path]]:
    """Return a module's source, and the modules of this package that it imports."""
    source, imported_paths = path.read_bytes(), []
    for module, names in _IMPORT.findall(source):
        stem = _PACKAGE_DIRECTORY.joinpath(*module.decode().split("."))
        imported_paths += [stem, *(stem / name for name in re.findall(r"\w+", names.decode()))]
    return source, [module for stem in imported_paths if (module := stem.with_suffix(".py")).is_file()]


@cache
def _hash_reachable_source(path: Path) -> str:
    """Hash a module and all of the package that it imports: every callee and constant of its kernels."""
    paths = [path]
    for module in paths:
        paths += [imported for imported in dict.fromkeys(_read_module(module)[1]) if imported not in paths]
    return hashlib.sha256(b"\0".join(_read_module(module)[0] for module in paths)).hexdigest()[:16]


class _SourceHashLocator(InTreeCacheLocator):
    def __init__(self, py_func: Any, py_file: str) -> None:
        super().__init__(py_func, py_file)
        self._source_hash = _hash_reachable_source(Path(py_file))
        self._cache_path = f"{_find_cache_directory()}/{py_func.__module__}-{self._source_hash}"

    def get_source_stamp(self) -> Any:
        return self._source_hash


class _KernelCacheImpl(CompileResultCacheImpl):
    _locator_classes = [_SourceHashLocator]  # noqa: RUF012


class _KernelCache(FunctionCache):
    _impl_class = _KernelCacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load machine code without importing the compiler."""
        rtsys.initialize(target_context)
        overload = self._load_overload(sig, target_context)
        # Two jobs that save different signatures concurrently can overwrite each other's data files.
        return overload if overload and overload.signature.args == tuple(sig) else None


def compile_kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile on first use and cache on disk. Kernels release the GIL: threads come from `map_ordered`."""
    kernel = numba.njit(nogil=True, error_model="numpy", **options)(function)
    if _find_cache_directory():
        kernel._cache = _KernelCache(function)
    return kernel


def compile_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel whose floating-point sums may be reordered to vectorise. NaN keeps its meaning."""
    return compile_kernel(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


def compile_polynomial(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel with fused multiply-adds, whose operations keep their order."""
    return compile_kernel(function, fastmath={"contract"})


def compile_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a scalar function into the kernels that call it, so that their loops can vectorise."""
    return compile_kernel(function, fastmath={"contract"}, forceinline=True)


def compile_without_refcounts(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that allocates no array.

    Reference counts are atomic, and dominate an inner loop that passes an array to another kernel.
    """
    return compile_kernel(function, _nrt=False)
