"""The Python package samples, however it was installed, in an environment with nothing else."""

import re
import sys
from pathlib import Path

import pytest

from shell import ROOT, VERSION, check_dependencies, exports, has_cuda, run

# Follows the README's first example.
PROBE = """
import nextok.ops
from importlib.metadata import version
print(version("nextok"), nextok.__version__, nextok._native.__file__)
"""


def install_and_sample(requirement, folder, builder, python=sys.executable):
    """Gives the path of the installed extension."""
    run(python, "-m", "venv", "--without-pip", folder / "venv")
    inside = folder / "venv/bin/python"
    pip = [python, "-m", "pip", "--python", inside]
    run(*pip, "install", "--no-compile", requirement, cwd=folder, env=builder)

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    assert "assert" in example
    printed = run(inside, "-I", "-W", "error", "-c", example + PROBE, cwd=folder)
    *versions, path = printed.splitlines()[-1].split(maxsplit=2)
    extension = Path(path)
    assert versions == [VERSION, VERSION]
    assert extension.is_relative_to(folder) and extension.name == "_native.abi3.so"
    assert extension.with_name("_native.pyi").exists() and extension.with_name("py.typed").exists()
    assert exports(extension) == {"PyInit__native"}
    check_dependencies(extension)
    return extension


@pytest.fixture(scope="module")
def wheel(repository, builder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", repository, folder)
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        "dist",
        ".",
        cwd=folder,
        env=builder,
    )
    (built,) = folder.glob(f"dist/nextok-{VERSION}-cp311-abi3-*.whl")
    return built


def test_wheel(wheel, builder, with_nvcc, tmp_path):
    assert has_cuda(install_and_sample(wheel, tmp_path, builder)) == with_nvcc


def test_the_same_wheel_on_a_newer_python(given, wheel, builder, tmp_path):
    install_and_sample(wheel, tmp_path, builder, given("--newer-python"))


def test_a_finished_wheel(given, builder, tmp_path):
    install_and_sample(given("--wheel"), tmp_path, builder)


def test_sdist(repository, builder, with_nvcc, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, repository)
    sdist = tmp_path / f"nextok-{VERSION}.tar.gz"
    assert has_cuda(install_and_sample(sdist, tmp_path, builder)) == with_nvcc


def test_git_url(repository, builder, with_nvcc, tmp_path):
    url = f"git+{repository.as_uri()}"
    assert has_cuda(install_and_sample(url, tmp_path, builder)) == with_nvcc
