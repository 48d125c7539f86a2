"""Fixtures for every Python test.

A test that takes `backend` runs once on each back end that this machine has. One that takes `cuda`
runs on the GPU, or is skipped with the reason. With NEXTOK_REQUIRE_GPU=1, a missing GPU fails both.
"""

import os

import pytest

pytest.register_assert_rewrite("harness")

import nextok  # noqa: E402
from harness import Backend  # noqa: E402

GPU_REQUIRED = os.environ.get("NEXTOK_REQUIRE_GPU") == "1"
BACKENDS = list(dict.fromkeys(nextok.backends() + ["cuda"] * GPU_REQUIRED))


def pytest_itemcollected(item):
    if "cuda" in item.fixturenames or "cuda" in item.name:
        item.add_marker("gpu")


def open_cuda():
    unavailable = pytest.fail if GPU_REQUIRED else pytest.skip
    if "cuda" not in nextok.backends():
        unavailable("no CUDA back end: there is no GPU, or nextok was built without nvcc")
    try:
        import torch
    except ImportError:
        unavailable("the CUDA tests hold their arrays in PyTorch, which is not installed")
    if not torch.cuda.is_available():
        unavailable("this build of PyTorch cannot use the GPU")
    return Backend("cuda", "cuda")


@pytest.fixture(scope="session")
def cuda():
    return open_cuda()


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return open_cuda() if request.param == "cuda" else Backend(request.param, "cpu")
