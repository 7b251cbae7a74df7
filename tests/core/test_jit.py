"""The kernel cache, on a copy of the package with two small kernel modules."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prsflow

CALLEE = """
from prsflow.core.jit import compile_kernel

OFFSET = {offset}

@compile_kernel
def scale_value(value):
    return {factor} * value
"""
CALLER = """
from prsflow.core.callee import OFFSET, scale_value
from prsflow.core.jit import compile_kernel

@compile_kernel
def transform_value(value):
    return scale_value(value) + OFFSET
"""
PROGRAM = """
import numba
from prsflow.core.caller import transform_value
print(transform_value(10), sum(transform_value.stats.cache_hits.values()), repr(numba.config.CACHE_DIR))
"""


@pytest.fixture
def package(tmp_path):
    source = Path(prsflow.__file__).parent
    shutil.copytree(source / "core", tmp_path / "prsflow/core", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(source / "__init__.py", tmp_path / "prsflow")
    (tmp_path / "prsflow/core/caller.py").write_text(CALLER)
    return tmp_path / "prsflow"


def run_kernel(package, factor, offset, prelude="", **variables):
    (package / "core/callee.py").write_text(CALLEE.format(factor=factor, offset=offset))
    environment = {
        name: os.environ[name] for name in os.environ.keys() - {"NUMBA_CACHE_DIR", "XDG_CACHE_HOME"}
    }
    command = [sys.executable, "-B", "-c", prelude + PROGRAM]
    return subprocess.check_output(
        command, cwd=package.parent, env=environment | variables, text=True
    ).split()


def test_a_changed_callee_or_constant_in_another_file_is_recompiled(package):
    assert run_kernel(package, 1, 0) == ["10", "0", "''"]
    assert run_kernel(package, 1, 0) == ["10", "1", "''"]
    assert run_kernel(package, 2, 0)[0] == "20"
    assert run_kernel(package, 2, 5)[0] == "25"


def test_a_read_only_install_needs_no_home_directory(package, tmp_path):
    (package / "__pycache__").touch()
    prelude = "import os, pwd; os.environ.pop('HOME', None); pwd.getpwuid = {}.__getitem__"
    assert run_kernel(package, 3, 0, prelude, TMPDIR=str(tmp_path))[0] == "30"
    assert any(tmp_path.glob("prsflow-*/kernels-*/*/*.nbc"))
