"""CuPy and JAX on the GPU, and calls that mix frameworks and streams."""

import numpy as np
import pytest

import nextok
from nextok import Params, Result

VOCAB = 1000
BEST = [7, 933, 12]
LOGITS = np.eye(VOCAB, dtype=np.float32)[BEST]
DELAY_CYCLES = 100_000_000  # some tens of milliseconds


@pytest.fixture
def torch(cuda):
    return pytest.importorskip("torch")


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of a GPU
    return pytest.importorskip("jax")


@pytest.fixture
def sampler(cuda, torch):
    """It has run a step, since the first launch of a kernel may wait for the whole device."""
    sampler = cuda.sampler(VOCAB, slots=3)
    sampler.start_many(range(3), Params(temperature=0))
    sampler.sample(cuda.put(LOGITS), [0, 1, 2], append=False)
    torch.cuda.synchronize()
    return sampler


def delay(torch, stream):
    """Keeps a CuPy stream busy, so that work on any other stream would overtake it."""
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(DELAY_CYCLES)


def test_a_device_may_be_named_in_any_way(torch):
    for device in ("cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0)):
        assert nextok.Sampler(VOCAB, device=device).device == "cuda:0"


def test_pinned_tensors_are_on_the_host(torch):
    logits = torch.tensor(LOGITS).pin_memory()
    assert nextok.sample(logits, temperature=0).tokens.tolist() == BEST


def test_prompts_in_a_matrix_on_the_device(torch, sampler):
    prompts = torch.tensor([[1, 2, 3], [-1, 4, 5]], device="cuda")
    sampler.start_many([2, 0], prompts=prompts)
    assert [sampler.history(slot).prompt for slot in (2, 0)] == [[1, 2, 3], [4, 5]]


def test_ragged_drafts_on_the_device_need_their_size(cuda, sampler):
    logits, ends = cuda.put(LOGITS), cuda.put([2])
    with pytest.raises(ValueError, match="max_drafts"):
        sampler.verify(logits, [0], BEST[:2], draft_ends=ends)
    out = sampler.verify(logits, [0], BEST[:2], draft_ends=ends, max_drafts=2)
    assert out.tokens.tolist() == [BEST]


def test_cupy_calls_follow_cupys_current_stream(torch, cupy, sampler):
    source, logits = cupy.asarray(LOGITS), cupy.zeros_like(cupy.asarray(LOGITS))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = sampler.sample(logits, [0, 1, 2], append=False, logprobs=1)
        delay(torch, stream)
        logits[...] = source
        sampler.sample(logits, [0, 1, 2], out=out)
        sampler.append(0, [5])  # has no array to tell the stream by
        assert sampler.history(0).output == [7, 5]
        assert isinstance(out.top_logprobs, cupy.ndarray)
        assert out.tokens.tolist() == BEST


def test_arrays_from_two_streams_meet_in_one_call(torch, cupy, sampler):
    logits = torch.tensor(LOGITS, device="cuda")
    source = cupy.arange(3)
    slots, tokens = cupy.full(3, -1), cupy.zeros(3, cupy.int32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        delay(torch, stream)
        slots[...] = source
        sampler.sample(logits, slots, out=Result(tokens=tokens))
        assert tokens.tolist() == BEST


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_sees_finished_results(torch, jax, sampler, dtype):
    if jax.default_backend() != "gpu":
        pytest.skip("this build of JAX cannot use the GPU")
    logits = jax.numpy.asarray(LOGITS, dtype)
    for _ in range(2):  # the second time, nothing is compiled meanwhile
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(DELAY_CYCLES)
            out = sampler.sample(logits * 2, jax.numpy.arange(3), logprobs=0)
        assert isinstance(out.tokens, jax.Array)
        assert (out.tokens + 0).tolist() == BEST
    assert nextok.score(logits, out.tokens).rank.tolist() == [1, 1, 1]
    assert sampler.process(logits, [0, 1, 2]).argmax(axis=1).tolist() == BEST
