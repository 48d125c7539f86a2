"""Trouble in the data is flagged in that row's status, and touches no other row."""

import numpy as np
import pytest

import nextok
from harness import DTYPES, assert_close, host, listed, only, pack_mask
from oracle import BAD_INPUT, BAD_SLOT, EMPTY, INF, NAN, TRUNCATED, Request

VOCAB, FALLBACK, PEAK = 40, 11, 35
PEAKED = np.where(only([PEAK], VOCAB), 100, 0).astype(np.float32)


@pytest.fixture
def sampler(backend):
    """Slots 0 to 2 are running, slot 3 was stopped and slot 4 was never started."""
    sampler = backend.sampler(VOCAB, slots=5, fallback_token=FALLBACK)
    sampler.start_many([0, 1, 2, 3], [nextok.Params(seed=1)] * 4)
    sampler.stop(3)
    return sampler


def outputs(sampler):
    return [sampler.history(slot).output for slot in range(3)]


def assert_nothing_drawn(out, row, status, token=FALLBACK):
    assert (listed(out.tokens)[row], listed(out.status)[row]) == (token, status)
    assert np.isnan(host(out.logprob)[row]) and listed(out.rank)[row] == 0
    assert set(listed(out.top_tokens)[row]) == {-1}
    assert set(listed(out.top_logprobs)[row]) == {-np.inf}


def test_flag_values():
    names = ["NAN", "INF", "TRUNCATED", "EMPTY", "BAD_SLOT", "BAD_INPUT"]
    assert [nextok.Status[name] for name in names] == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("value", "flag", "token"), [(np.nan, NAN, PEAK), (np.inf, INF, 2)])
def test_nonfinite_logits_are_flagged_only_where_allowed(
    backend, sampler, value, flag, token, dtype
):
    row = np.where(only([2], VOCAB), value, PEAKED)
    sampler.update(2, nextok.Params(logit_bias={2: -np.inf}))
    mask = pack_mask([np.ones(VOCAB), ~only([2], VOCAB), np.ones(VOCAB)])
    out = sampler.sample(backend.repeat(row, 3, dtype), [0, 1, 2], mask=backend.put(mask))
    assert listed(out.status) == [flag, 0, 0]
    assert listed(out.tokens) == [token, PEAK, PEAK]
    assert outputs(sampler) == [[token], [PEAK], [PEAK]]


def test_infinite_logits_count_as_zero_and_are_not_edited(backend):
    sampler = backend.started(4, output=[0], presence_penalty=9, logit_bias={3: 5}, temperature=2)
    logits = backend.put([[np.inf, 3e38, np.nan, np.inf]])
    assert listed(sampler.process(logits, [0])) == [[0, -np.inf, -np.inf, 0]]
    out = sampler.sample(logits, [0], logprobs=0, logprobs_mode="processed")
    assert listed(out.status) == [NAN | INF]
    assert_close(host(out.logprob), [np.log(0.5)])


@pytest.mark.parametrize(
    ("params", "status"),
    [
        ({}, 0),
        ({"repetition_penalty": 2}, TRUNCATED),
        ({"repetition_penalty": 2, "penalty_window": 4}, 0),
        ({"repetition_penalty": 2, "penalty_window": 5}, TRUNCATED),
        ({"repetition_penalty": 2, "convention": "sglang"}, 0),
        ({"presence_penalty": 1}, 0),
        ({"presence_penalty": 1, "convention": "llama_cpp"}, TRUNCATED),
        ({"frequency_penalty": 1, "convention": "llama_cpp"}, TRUNCATED),
    ],
    ids=str,
)
def test_truncated_only_when_a_penalty_needs_the_dropped_token(backend, params, status):
    sampler = backend.serving(VOCAB, [Request(params, [1, 2], [3, 4])], max_history=4)
    logits = backend.put([PEAKED])
    assert listed(sampler.sample(logits, [0]).status) == [0]
    assert listed(sampler.sample(logits, [0]).status) == [status]
    assert sampler.history(0).output == [3, 4, PEAK, PEAK]


def test_padding_rows(backend, sampler):
    logits = backend.put([np.full(VOCAB, np.nan), PEAKED, PEAKED])
    out = sampler.sample(logits, backend.put([-1, 1, -1]), logprobs=2, entropy=True, kept=True)
    assert_nothing_drawn(out, 0, 0)
    assert_nothing_drawn(out, 2, 0)
    assert np.isnan(host(out.entropy)).tolist() == [True, False, True]
    assert listed(out.kept_count) == [0, VOCAB, 0]
    assert outputs(sampler) == [[], [PEAK], []]
    out.raise_for_status()


@pytest.mark.parametrize(
    "params",
    [{"allowed_tokens": [1]}, {"logit_bias": {0: -np.inf}}, {"allowed_tokens": [0, 2]}],
    ids=str,
)
def test_bans_that_together_leave_nothing(backend, sampler, params):
    sampler.update(0, nextok.Params(**params))
    sampler.update(1, nextok.Params(**params))
    rows = np.stack([np.where(only([0, 2], VOCAB), -np.inf, 1), PEAKED, PEAKED])
    mask = pack_mask([only([0], VOCAB), np.zeros(VOCAB), np.ones(VOCAB)])
    logits, mask = backend.put(rows, "float32"), backend.put(mask)
    out = sampler.sample(logits, [0, 1, 2], mask=mask, logprobs=2)
    assert_nothing_drawn(out, 0, EMPTY)
    assert_nothing_drawn(out, 1, EMPTY)
    assert outputs(sampler) == [[], [], [PEAK]]
    assert (host(sampler.process(logits, [0, 1, 2], mask=mask))[:2] == -np.inf).all()


@pytest.mark.parametrize("slot", [3, 4, 5, -2, 2**31, 2**32, 2**32 - 1, -(2**63)])
def test_slots_that_are_not_running(backend, sampler, slot):
    out = sampler.sample(backend.repeat(PEAKED, 2), backend.put([slot, 0]), logprobs=2)
    assert_nothing_drawn(out, 0, BAD_SLOT)
    assert listed(out.status)[1] == 0
    assert outputs(sampler) == [[PEAK], [], []]


@pytest.mark.parametrize("rows", [3, 700])
@pytest.mark.parametrize("appending", [[0, -1], [0], [-1], []], ids=str)
def test_a_repeated_slot_fails_on_all_its_rows_if_any_appends(backend, sampler, appending, rows):
    slots, append = np.full(rows, -1), np.zeros(rows, bool)
    slots[[0, 1, -1]] = 0, 1, 0
    append[[1, *appending]] = True
    out = sampler.sample(
        backend.repeat(PEAKED, rows), backend.put(slots), append=backend.put(append)
    )
    token, status = (FALLBACK, BAD_SLOT) if appending else (PEAK, 0)
    assert host(out.tokens)[[0, 1, -1]].tolist() == [token, PEAK, token]
    assert host(out.status)[[0, 1, -1]].tolist() == [status, 0, status]
    assert outputs(sampler) == [[], [PEAK], []]


@pytest.mark.parametrize(
    ("name", "value"),
    [("mask_rows", v) for v in (2, -2, 2**32)]
    + [("logits_rows", v) for v in (2, -1, 2**32)]
    + [("positions", v) for v in (-1, -(2**63))],
)
def test_invalid_indices(backend, sampler, name, value):
    mask = backend.put(pack_mask(np.ones((2, VOCAB))))
    indices = {name: backend.put([value, 0])}
    out = sampler.sample(backend.repeat(PEAKED, 2), [0, 1], mask=mask, logprobs=2, **indices)
    assert_nothing_drawn(out, 0, BAD_INPUT)
    assert outputs(sampler) == [[], [PEAK], []]


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", v) for v in (-1.0, np.nan, np.inf)]
    + [(name, v) for name in ("top_p", "min_p") for v in (-0.1, 1.1, np.nan)]
    + [("top_k", -2)],
)
def test_invalid_parameters_in_an_array(backend, name, value):
    logits = backend.repeat(PEAKED, 2)
    out = backend.sample(logits, seed=1, positions=0, logprobs=2, **{name: backend.put([value, 1])})
    assert_nothing_drawn(out, 0, BAD_INPUT, token=0)
    assert (listed(out.tokens)[1], listed(out.status)[1]) == (PEAK, 0)
    with pytest.raises(ValueError, match=name):
        backend.sample(logits, **{name: value})


def test_raise_for_status_names_the_row_and_the_cause(backend, sampler):
    logits = backend.put([PEAKED, PEAKED, np.full(VOCAB, -np.inf)])
    with pytest.raises(nextok.StatusError, match=r"(?s)row 2.*EMPTY"):
        sampler.sample(logits, [0, 1, 2]).raise_for_status()
    logits = backend.put([PEAKED, np.where(only([0], VOCAB), np.nan, PEAKED)])
    with pytest.raises(nextok.StatusError, match=r"(?s)row 1.*NAN"):
        sampler.sample(logits, [0, 1]).raise_for_status()
