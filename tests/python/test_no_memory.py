"""Each allocation that Python makes for a call may fail, and then the call has no effect."""

import sys

import numpy as np
import pytest

from nextok import Params, Result, Sampler

testcapi = pytest.importorskip("_testcapi", reason="this Python lacks the hook that fails them")
pytestmark = pytest.mark.skipif(
    sys.version_info >= (3, 12), reason="CPython 3.12 itself crashes if it fails to make a function"
)

PARAMS = Params(seed=2, logit_bias={1: 0.5}, stop_tokens=[2], bad_words=[[1, 2]], mirostat_tau=3)
ROWS = [[0.5 * token for token in range(8)]] * 2
LOGITS = np.float32(ROWS)
SAMPLED = Result(tokens=np.zeros(2, np.int32), status=np.zeros(2, np.int32))
VERIFIED = Result(
    tokens=np.int32([[0, 0]]), status=np.int32([0]), accepted=np.int32([0]), path=np.int32([[0]])
)
CALLS = {
    "start": lambda s: s.start(0, PARAMS, [1, 2, 3]),
    "start_many": lambda s: s.start_many([0, 1], PARAMS, [[1, 2]] * 2, [list(range(8))] * 2),
    "update": lambda s: s.update(0, PARAMS, output=[4, 5]),
    "append": lambda s: s.append([0, 1], [[1, 2]] * 2),
    "history": lambda s: s.history(0),
    "sample": lambda s: s.sample(ROWS, [0, 1], [[-1]] * 2, out=SAMPLED),
    "sample, with new results": lambda s: s.sample(LOGITS, [0, 1], logprobs=1),
    "verify, with new results": lambda s: s.verify(LOGITS, [0], [[7]]),
    "verify": lambda s: s.verify(LOGITS, [0], [[7]], out=VERIFIED),
}


def started():
    sampler = Sampler(8, slots=2, max_history=16, threads=1, max_sequence_tokens=8)
    sampler.start_many([0, 1], Params(seed=1, logit_bias={3: 1}, bad_words=[[5]]), [[1], [2]])
    return sampler


def histories(sampler):
    return sampler.history(0), sampler.history(1)


def outcome(call, sampler, allocation):
    """The exception that the call raises with that allocation failing, if any."""
    testcapi.set_nomemory(allocation, allocation + 1)
    try:
        call(sampler)
    except Exception as error:
        return error
    finally:
        testcapi.remove_mem_hooks()
    return None


@pytest.mark.parametrize("name", CALLS)
def test_a_call_happens_whole_or_not_at_all(name):
    witness, failures = started(), 0
    before = histories(witness)
    CALLS[name](witness)
    for allocation in range(200):
        sampler = started()
        error = outcome(CALLS[name], sampler, allocation)
        failures += error is not None
        assert histories(sampler) == (before if error else histories(witness)), (allocation, error)
        assert error is None or isinstance(error, MemoryError), allocation
    assert failures > 0
