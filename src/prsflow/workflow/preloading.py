"""Fork local jobs from one process that has imported the libraries, which spares each job about a second.

Snakemake still schedules every job and writes its script, which a fork runs in place of a new interpreter.
Jobs on a cluster, in conda environments or under plain Snakemake have no server, and import for themselves.
"""

import fcntl
import gc
import os
import pickle
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import prsflow
from prsflow.core.parallel import configure_process

_FIRST_MODULES = ("snakemake.iocontainers", "prsflow.steps.base", "prsflow.io.genotypes.opening")
_PRELOADED_PACKAGES = "steps io qc harmonization cohort ancestry gwas ld methods scoring evaluation report"
# glibc would return freed arrays to the kernel, and page faults would then slow a small study.
_ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_server_addresses: list[str] = []


@contextmanager
def start_job_server() -> Iterator[None]:
    """Serve this process's jobs until the block ends. Only this user can reach the socket."""
    with (
        tempfile.TemporaryDirectory(prefix="prsflow-", dir="/tmp") as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{directory}/jobs")  # TMPDIR may be longer than a socket's path can be.
        listener.listen()
        code = f"from prsflow.workflow.preloading import serve_jobs; serve_jobs({listener.fileno()})"
        with subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            env=_ALLOCATOR_SETTINGS | os.environ,
            pass_fds=[listener.fileno()],
        ) as server:
            _server_addresses.append(listener.getsockname())
            listener.close()
            try:
                yield
            finally:
                _server_addresses.pop()
                server.kill()


def redirect_scripts() -> None:
    """Make Snakemake run its Python scripts in forks of the server. It has no public hook for this."""
    from snakemake.script import PythonScript

    def execute_script(_script: PythonScript, path: str, edit: bool = False) -> None:
        if status := call_preloaded(runpy.run_path, path, None, "__main__"):
            raise subprocess.CalledProcessError(status, path)

    PythonScript.execute_script = execute_script


def call_preloaded(function: Callable[..., object], *arguments: Any) -> int:
    """Call `function` in a fork of the server, or here if there is none, and return its exit status.

    The fork has this process's streams, directory and environment.
    """
    if not _server_addresses:
        function(*arguments)
        return 0
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_server_addresses[-1])
        socket.send_fds(connection, [b"\0"], [1, 2])
        connection.sendall(pickle.dumps((Path.cwd(), dict(os.environ), function, arguments)))
        status = connection.recv(1)
    return status[0] if status else 1  # A fork that was killed sends nothing.


def serve_jobs(descriptor: int) -> None:
    """Import a module whenever no job waits, until the launcher closes standard input."""
    configure_process()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks.
    listener, preloader = socket.socket(fileno=descriptor), _preload_modules()
    timeout: float | None = 0
    next(preloader)
    while True:
        ready, _, _ = select.select([listener, sys.stdin], [], [], timeout)
        if sys.stdin in ready:
            return
        if listener in ready:
            with listener.accept()[0] as connection:
                gc.freeze()  # A collection in a fork would copy every page of the imported objects.
                if not os.fork():
                    listener.close()
                    _run_forked_job(connection)
        elif not next(preloader, False):
            timeout = None


def _preload_modules() -> Iterator[bool]:
    for name in _FIRST_MODULES:
        import_module(name)
    yield True
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    rtsys.initialize(cpu_target.target_context)
    for name in _PRELOADED_PACKAGES.split():
        package = import_module(f"{prsflow.__name__}.{name}")
        for module in pkgutil.walk_packages(getattr(package, "__path__", []), f"{package.__name__}."):
            yield True
            with suppress(Exception):  # A job that needs the module reports the error.
                import_module(module.name)


def _run_forked_job(connection: socket.socket) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for stream, descriptor in enumerate(socket.recv_fds(connection, 1, 2)[1], 1):
            os.dup2(descriptor, stream)
        directory, environment, function, arguments = pickle.load(connection.makefile("rb"))
        os.chdir(directory)
        os.environ.update(environment)
        # If the launcher is killed, its socket closes, and SIGIO ends this process too.
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
        try:
            function(*arguments)
            status = 0
        except SystemExit as error:
            status = int(bool(error.code))
        sys.stdout.flush()
        connection.send(bytes([status]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
