"""Fixtures that build nextok as its users do, from a copy of the working tree.

Those builds cannot see nvcc unless --with-nvcc is given. ccache, if it is there, lets them share
one compilation. The CUDA kernels are covered cheaply by --built and --wheel.
"""

import os
import shutil
from pathlib import Path

import pytest

from shell import ROOT, run


def pytest_addoption(parser):
    parser.addoption("--built", type=Path, help="a finished CMake build to test as well")
    parser.addoption("--wheel", type=Path, help="a finished wheel to test as well")
    parser.addoption("--newer-python", type=Path, help="another Python to install the wheel in")
    parser.addoption("--with-nvcc", action="store_true", help="let every build find nvcc (slow)")


@pytest.fixture(scope="session")
def with_nvcc(pytestconfig):
    return pytestconfig.getoption("with_nvcc")


@pytest.fixture(scope="session")
def given(pytestconfig):
    """Gives the path that an option names, or skips the test."""

    def path_of(option):
        return (pytestconfig.getoption(option) or pytest.skip(f"{option} is not given")).absolute()

    return path_of


@pytest.fixture(scope="session")
def builder(tmp_path_factory, with_nvcc):
    """The environment of whoever compiles nextok."""
    ours = ("NEXTOK_", "SKBUILD_", "PYTHONPATH")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    variables |= {"NEXTOK_WERROR": "ON", "TMPDIR": str(tmp_path_factory.mktemp("scratch"))}
    # Optimising takes most of a build's time, and --built and --wheel cover it.
    variables |= {"CMAKE_BUILD_TYPE": "None", "SKBUILD_CMAKE_BUILD_TYPE": "None"}
    if not with_nvcc:
        folders = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
        variables["PATH"] = os.pathsep.join(folders)
        for name in ("CUDACXX", "CUDA_PATH"):
            variables.pop(name, None)
    if shutil.which("ccache") and shutil.which("ninja"):
        # The cache sees paths from the build folder, so each is one level inside its sources.
        variables |= {
            "CMAKE_GENERATOR": "Ninja",
            "CMAKE_C_COMPILER_LAUNCHER": "ccache",
            "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
            "CCACHE_BASEDIR": str(tmp_path_factory.getbasetemp()),
            "SKBUILD_BUILD_DIR": "build",
        }
    return variables


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository whose one commit is the working tree."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", "--initial-branch=main", cwd=copy)
    run("git", "add", ".", cwd=copy)
    author = ["-c", "user.name=nextok", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "--no-verify", "--message=The working tree", cwd=copy)
    return copy
