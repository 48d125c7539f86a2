"""`score` gives a trainer the probabilities that tokens were drawn from."""

import numpy as np
import pytest
from scipy.special import log_softmax

import nextok
from harness import (
    DTYPES,
    MODES,
    assert_close,
    assert_same_bits,
    host,
    listed,
    pack_mask,
    rounded,
    unpack_mask,
)
from oracle import BAD_INPUT, Request, Step
from workloads import columns, likely_tokens, pick, random_cuts, random_mask, random_row

FIELDS = ("logprob", "rank", "top_tokens", "top_logprobs", "entropy", "kept_count")
SHAPES = [(33, 64), (1025, 32), (50257, 4)]


def random_rows(backend, vocab, rows, mode):
    """Logits, the oracle's steps, and the keywords that describe those steps."""
    rng = np.random.default_rng([vocab, MODES.index(mode)])
    dtype = pick(rng, DTYPES)
    logits = rounded([random_row(rng, vocab) for _ in range(rows)], dtype)
    mask = np.stack([random_mask(rng, vocab) for _ in range(rows)])
    logits[:, 7], mask[:, 7] = 1, True  # so that no row is empty
    settings = [random_cuts(rng, vocab) for _ in range(rows)]
    steps = [Step(*row) for row in zip(logits, map(Request, settings), mask, strict=True)]
    keywords = columns(backend, settings) | {"mask": backend.put(pack_mask(mask))}
    keywords |= {"logprobs": 4, "logprobs_mode": mode, "entropy": True, "kept": True}
    return backend.put(logits, dtype), steps, keywords


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("vocab", "rows"), SHAPES)
def test_scoring_a_drawn_token_gives_the_bits_that_sample_gave(backend, vocab, rows, mode):
    logits, _, keywords = random_rows(backend, vocab, rows, mode)
    drawn = backend.sample(logits, positions=0, **keywords)
    del keywords["seed"]
    scored = backend.score(logits, drawn.tokens, **keywords)
    for name in FIELDS:
        assert_same_bits(*(np.float32(host(getattr(r, name))) for r in (scored, drawn)), name)
    assert listed(scored.status) == listed(drawn.status)
    assert listed(scored.kept_mask) == listed(drawn.kept_mask)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("vocab", "rows"), SHAPES)
def test_any_token_is_scored_as_the_oracle_scores_it(backend, vocab, rows, mode):
    logits, steps, keywords = random_rows(backend, vocab, rows, mode)
    del keywords["seed"]
    rng = np.random.default_rng(0)
    tokens = [likely_tokens(rng, step.logits, 1)[0] for step in steps]
    out = backend.score(logits, backend.put(tokens), **keywords)
    results = zip(*map(listed, (out.logprob, out.rank, out.entropy, out.kept_count)), strict=True)
    for step, token, (logprob, rank, entropy, count) in zip(steps, tokens, results, strict=True):
        expected = step.distribution(mode, count)
        assert count in ([1] if step.greedy else step.kept_counts)
        assert rank == expected.rank(token)
        assert_close([logprob, entropy], [expected.logprobs[token], expected.entropy])


@pytest.mark.parametrize(("vocab", "rows"), SHAPES)
def test_the_kept_mask_replays_the_distribution_without_the_cuts(backend, vocab, rows):
    logits, _, keywords = random_rows(backend, vocab, rows, "processed")
    drawn = backend.sample(logits, positions=0, **keywords)
    assert unpack_mask(drawn.kept_mask).sum(axis=1).tolist() == listed(drawn.kept_count)
    replay = {"mask": drawn.kept_mask, "temperature": keywords["temperature"]}
    scored = backend.score(logits, drawn.tokens, logprobs_mode="scaled", entropy=True, **replay)
    assert_close(host(scored.logprob), host(drawn.logprob))
    assert_close(host(scored.entropy), host(drawn.entropy))
    assert listed(scored.rank) == listed(drawn.rank)
    again = backend.sample(logits, seed=keywords["seed"], positions=0, **replay)
    assert listed(again.tokens) == listed(drawn.tokens)


def test_the_kept_mask_goes_to_the_caller_s_buffer(backend):
    buffer = backend.put(np.full((1, 2), -1, np.int32))
    sampler = backend.started(40, top_k=2, logit_bias={3: 1, 39: 1})
    sampler.sample(backend.put([[0.0] * 40]), [0], kept=True, out=nextok.Result(kept_mask=buffer))
    assert listed(buffer) == [[1 << 3, 1 << 7]]


def test_padding_and_bad_ids(backend):
    out = backend.score(backend.repeat(np.zeros(4), 5), backend.put([-1, -100, 4, 2**32, 3]))
    assert listed(out.status) == [0, 0, BAD_INPUT, BAD_INPUT, 0]
    assert listed(out.rank) == [0, 0, 0, 0, 4]
    assert np.isnan(host(out.logprob)).tolist() == [True] * 4 + [False]


def test_a_batch_of_sequences_shifted_by_one(backend):
    rng = np.random.default_rng(0)
    logits, ids = rng.standard_normal((3, 6, 50), np.float32), rng.integers(50, size=(3, 6))
    out = backend.score(backend.put(logits)[:, :-1], backend.put(ids)[:, 1:])
    logprobs = log_softmax(logits[:, :-1].astype(np.float64), axis=2)
    assert_close(host(out.logprob), np.take_along_axis(logprobs, ids[:, 1:, None], 2)[..., 0])


def test_a_prompt_of_32768_rows(backend):
    rng, rows = np.random.default_rng(0), 32768
    logits, tokens = rng.standard_normal((rows, 40), np.float32), rng.integers(40, size=rows)
    out = backend.score(backend.put(logits), backend.put(tokens))
    logprobs = log_softmax(logits.astype(np.float64), axis=1)
    assert_close(host(out.logprob), logprobs[np.arange(rows), tokens])
