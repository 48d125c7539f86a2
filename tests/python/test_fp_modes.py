"""Python's numbers reach the library with the same bits under any floating-point mode."""

import ctypes
import ctypes.util
import platform
from contextlib import contextmanager

import numpy as np
import pytest

import nextok

ROUNDINGS = {
    "x86_64": {"downward": 0x400, "upward": 0x800, "toward zero": 0xC00},
    "aarch64": {"downward": 0x800000, "upward": 0x400000, "toward zero": 0xC00000},
}
# Rounding to nearest takes 0.1 up and 0.7 down, and the last is a denormal float32.
REALS = [0.1, 0.7, -0.1, -0.7, 1e-40]


@contextmanager
def rounding(name):
    if platform.machine() not in ROUNDINGS:
        pytest.skip("the numbers of this architecture's rounding modes are not known")
    libm, mode = ctypes.CDLL(ctypes.util.find_library("m")), ROUNDINGS[platform.machine()][name]
    assert libm.fesetround(mode) == 0
    try:
        yield
        assert libm.fegetround() == mode, "the caller's mode was not restored"
    finally:
        libm.fesetround(0)


@contextmanager
def flushing():
    torch = pytest.importorskip("torch", reason="PyTorch is what sets flush-to-zero")
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot set flush-to-zero on this CPU")
    try:
        yield
        assert 5e-324 * len(REALS) == 0, "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)


def observe():
    """What parameters, biases and logits from lists come to. No arithmetic is done out here."""
    sampler, zeros = nextok.Sampler(len(REALS), slots=2), np.zeros(len(REALS), np.float32)
    params = nextok.Params(temperature=0.7, top_p=0.1, seed=1, logit_bias=dict(enumerate(REALS)))
    sampler.start_many([0, 1], [params, nextok.Params()])
    with pytest.raises(ValueError, match="top_p"):
        sampler.update(0, nextok.Params(top_p=2))
    arrays = [
        sampler.process(zeros, 0),
        sampler.process(zeros, 0, edits_only=True),
        sampler.process(REALS, 1),
        nextok.sample(REALS, temperature=0.1, seed=1, positions=0, logprobs=2).top_logprobs,
    ]
    return sampler.history(0), [array.tobytes() for array in arrays]


@pytest.mark.parametrize("mode", ["downward", "upward", "toward zero", "flush to zero"])
def test_modes_change_nothing(mode):
    expected = observe()
    with flushing() if mode == "flush to zero" else rounding(mode):
        actual = observe()
    assert actual == expected
