"""Edited values, kept sets, logprobs, ranks and entropy agree with the float64 oracle."""

from functools import cache

import numpy as np
import pytest

from harness import (
    DTYPES,
    MODES,
    assert_close,
    host,
    kept_tokens,
    listed,
    pack_mask,
    rounded,
    strided,
    unpack_mask,
)
from oracle import CONVENTIONS, EMPTY, FLT_MAX, Request, Step
from workloads import extreme_row, pick, random_batch, random_request, random_row

ROWS_BY_VOCAB = {1: 24, 31: 96, 33: 96, 1025: 64, 50257: 6, 151936: 3, 262208: 2}


@cache
def case(vocab, dtype):
    rng = np.random.default_rng([vocab, DTYPES.index(dtype)])
    logits, requests, mask = random_batch(rng, vocab, ROWS_BY_VOCAB[vocab])
    return rounded(logits, dtype), requests, mask


def with_odd_stride(backend, logits, dtype):
    """Unaligned rows between values that would show if they were read."""
    rows, vocab = logits.shape
    stride = (vocab + 2) | 1
    flat = np.resize(np.float32([np.inf, np.nan, 6e4]), 1 + rows * stride)
    strided(flat[1:], (rows, vocab), stride)[:] = logits
    return strided(backend.put(flat, dtype)[1:], (rows, vocab + 1), stride)


def check_values(sampler, logits, mask, steps):
    slots = list(range(len(steps)))
    edited = host(sampler.process(logits, slots, mask=mask, edits_only=True))
    processed = host(sampler.process(logits, slots, mask=mask))
    for row, step in enumerate(steps):
        note = f"row {row}: {step.request.params}"
        vocab = len(step.logits)
        count = len(kept_tokens(processed[row, :vocab]))
        assert count in ([0] if step.status & EMPTY else step.kept_counts), note
        np.testing.assert_array_equal(edited[row, :vocab], step.edited, note)
        np.testing.assert_array_equal(processed[row, :vocab], step.processed(count), note)


def check_results(sampler, logits, mask, steps, mode, n):
    out = sampler.sample(
        logits,
        list(range(len(steps))),
        mask=mask,
        append=False,
        logprobs=n,
        logprobs_mode=mode,
        entropy=True,
        kept=True,
    )
    tokens, status, counts, ranks = map(host, (out.tokens, out.status, out.kept_count, out.rank))
    logprobs, entropies, kept = host(out.logprob), host(out.entropy), unpack_mask(out.kept_mask)
    top_tokens, top_logprobs = host(out.top_tokens), host(out.top_logprobs)
    for row, step in enumerate(steps):
        note = f"{mode}, row {row}: {step.request.params}"
        if step.status & EMPTY:
            assert status[row] & EMPTY and np.isnan(logprobs[row]) and ranks[row] == 0, note
            assert tokens[row] == 0 and counts[row] == 0 and not kept[row].any(), note
            continue
        assert status[row] == step.status, note
        assert counts[row] in ([1] if step.greedy else step.kept_counts), note
        np.testing.assert_array_equal(
            np.flatnonzero(kept[row]), np.sort(step.order[: counts[row]]), note
        )
        assert kept[row, tokens[row]], note
        expected = step.distribution(mode, counts[row])
        assert ranks[row] == expected.rank(tokens[row]), note
        assert_close(logprobs[row], expected.logprobs[tokens[row]], note)
        assert_close(entropies[row], expected.entropy, note)
        np.testing.assert_array_equal(top_tokens[row], expected.top(n)[0], note)
        assert_close(top_logprobs[row], expected.top(n)[1], note)


def check_everything(backend, logits, requests, mask=None, dtype="float32"):
    masks = [None] * len(logits) if mask is None else mask
    steps = [Step(*row) for row in zip(logits, requests, masks, strict=True)]
    longest = max(request.length for request in requests)
    sampler = backend.serving(logits.shape[1], requests, max_history=longest + 1)
    placed = with_odd_stride(backend, logits, dtype)
    words = None if mask is None else backend.put(pack_mask(mask))
    check_values(sampler, placed, words, steps)
    for mode, n in zip(MODES, (5, 256, 20, 64), strict=True):
        check_results(sampler, placed, words, steps, mode, n)
    np.testing.assert_array_equal(host(placed)[:, :-1], logits, "the logits were written")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", ROWS_BY_VOCAB)
def test_random_requests(backend, vocab, dtype):
    check_everything(backend, *case(vocab, dtype), dtype)


@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "equal", "sorted"])
def test_large_kept_sets_are_exact(backend, kind):
    rng = np.random.default_rng(1)
    settings = [
        {"top_k": 9000},
        {"top_p": 0.95, "temperature": 1.5},
        {"top_k": 3000, "top_p": 0.9, "temperature": 3},
        {"top_k": 7000, "top_p": 0.7, "min_p": 1e-3, "convention": "sglang", "temperature": 5},
        {"min_p": 1e-9},
    ]
    logits = np.stack([random_row(rng, 12001, kind) for _ in settings])
    check_everything(backend, logits, [Request({"seed": 1, **params}) for params in settings])


def test_long_histories(backend):
    rng = np.random.default_rng(2)
    logits = np.stack([random_row(rng, 9001, "peaked") for _ in range(6)])
    check_everything(backend, logits, [random_request(rng, row, 15000) for row in logits])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_extreme_values_never_make_an_infinity_or_a_nan(backend, dtype):
    rng = np.random.default_rng(3)
    logits = rounded([extreme_row(rng, 70) for _ in range(96)], dtype)
    requests = [random_request(rng, row, 30) for row in logits]
    huge = float(FLT_MAX)
    for request in requests:
        request.params |= {
            "temperature": pick(rng, [0, 1e-5, 1, 1e30, huge]),
            "repetition_penalty": pick(rng, [1, 1e-40, 1e-30, 1e30, huge]),
            "frequency_penalty": pick(rng, [0, huge, -huge, 1e-42]),
            "presence_penalty": pick(rng, [0, huge, -huge]),
            "logit_bias": {int(rng.integers(70)): pick(rng, [huge, -huge]) for _ in range(5)},
        }
    check_everything(backend, logits, requests, dtype=dtype)


def test_every_float16_and_bfloat16_value_is_widened_exactly(backend):
    patterns = np.arange(2**16, dtype=np.uint32)
    widened = {
        "float16": patterns.astype(np.uint16).view(np.float16).astype(np.float32),
        "bfloat16": (patterns << 16).view(np.float32),
    }
    for dtype, values in widened.items():
        values = values[np.isfinite(values)]
        out = backend.started(len(values)).process(backend.put([values], dtype), [0])
        np.testing.assert_array_equal(host(out)[0], values)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_edits_worked_by_hand(backend, convention):
    """Token 0 is in the prompt and token 1 twice in the output. This checks the oracle too."""
    expected = {
        "vllm": [6, 3.5],
        "transformers": [6, 3.5],
        "sglang": [12, 6.75],
        "tokenspeed": [12, 5.5],
        "llama_cpp": [4.5, 3.5],
        "tenstorrent": [6, 4.75],
    }[convention]
    params = {
        "repetition_penalty": 2,
        "frequency_penalty": 1,
        "presence_penalty": 0.5,
        "logit_bias": {0: 4, 1: 4},
        "convention": convention,
    }
    sampler = backend.started(2, prompt=[0], output=[1, 1], **params)
    assert listed(sampler.process(backend.put([[8.0, 8.0]]), [0])) == [expected]
    assert Step([8, 8], Request(params, [0], [1, 1])).edited.tolist() == expected


@pytest.mark.parametrize(
    ("params", "count"),
    [
        ({"top_p": 0.5}, 32),  # the 33rd has exactly half before it, which is not less than half
        ({"top_p": 0.51}, 33),
        ({"top_p": 0}, 1),
        ({"min_p": 1}, 64),
        ({"top_k": 8, "top_p": 0.25}, 2),
        ({"top_k": 2**40}, 64),
    ],
)
def test_boundaries_that_need_no_rounding(backend, params, count):
    processed = backend.started(64, **params).process(backend.put([[3.0] * 64]), [0])
    assert kept_tokens(processed[0]) == list(range(count))


def test_top_p_of_one_keeps_tokens_too_unlikely_to_have_mass(backend):
    processed = backend.started(3, top_p=1).process(backend.put([[0, -200, -1e30]]), [0])
    assert kept_tokens(processed[0]) == [0, 1, 2]
