"""Requests that a GPU's fast path settles give the reference's bits, at each size of cluster."""

import numpy as np
import pytest

from harness import Backend, host, pack_mask, rounded
from nextok import Params

REFERENCE = Backend("reference", "cpu")
FIELDS = ("tokens", "status", "logprob", "rank", "top_tokens", "kept_count", "kept_mask")
RL = {"logprobs": 0, "logprobs_mode": "processed"}


@pytest.fixture(params=[(1, 70_000), (4, 70_001), (40, 9_000)], ids=str)
def shape(request, backend):
    if backend.name == "reference":
        pytest.skip("it is what the others are compared with")
    return request.param


def assert_as_reference(backend, logits, dtype="float32", mask=None, seed=0, **options):
    def results(on):
        seeds = np.arange(len(logits)) + 100 * seed
        rows = on.put(rounded(logits, dtype), dtype)
        out = on.sample(rows, seed=seeds, positions=0, mask=on.put(mask), **options)
        arrays = {name: getattr(out, name) for name in FIELDS}
        return {name: host(array).tobytes() for name, array in arrays.items() if array is not None}

    assert results(backend) == results(REFERENCE)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", RL),
        ("float32", {"temperature": 0.7, **RL}),
        ("float16", {"min_p": 0.01, **RL}),
        ("bfloat16", {"top_k": 50, "kept": True, **RL, "logprobs": 3}),
        ("bfloat16", {"temperature": 0.2, "top_p": 0.9, "kept": True, **RL}),
        ("bfloat16", {"top_p": 0.3}),
    ],
    ids=str,
)
def test_wide_rows_with_ties(backend, shape, masked, dtype, options):
    random = np.random.default_rng(0)
    logits = 2.5 * random.standard_normal(shape, np.float32)
    mask = pack_mask(random.random(shape) < 0.5) if masked else None
    assert_as_reference(backend, logits, dtype, mask, **options)


@pytest.mark.parametrize("options", [{}, {"kept": True, **RL}], ids=str)
@pytest.mark.parametrize("tail", [-60, -26])
def test_a_nucleus_that_ends_within_the_error_of_an_estimate(backend, shape, tail, options):
    """Four tokens tie. The third is kept only if the tail has any mass at all."""
    logits = np.full(shape, tail, np.float32)
    logits[:, [5, 1500, 4000, -1]] = 0
    for seed in range(2):
        assert_as_reference(backend, logits, seed=seed, top_p=0.5, **options)


def assert_slots_as_reference(backend, logits, requests, steps=2, prompt=(), **options):
    """Through a sampler, whose common requests a GPU gives to its short kernel."""
    slots = list(range(len(logits)))
    params = [Params(seed=slot, **requests[slot % len(requests)]) for slot in slots]

    def results(on):
        sampler, rows = on.sampler(logits.shape[1], len(slots), None), on.put(logits)
        sampler.start_many(slots, params, [prompt] * len(slots))
        for _ in range(steps):
            out = sampler.sample(rows, slots, **options)
            yield [
                host(array).tobytes()
                for name in FIELDS
                if (array := getattr(out, name)) is not None
            ]

    assert list(results(backend)) == list(results(REFERENCE))


@pytest.mark.parametrize("options", [{}, RL], ids=str)
@pytest.mark.parametrize("cuts", [{}, {"top_k": 3, "convention": "sglang"}], ids=str)
@pytest.mark.parametrize("tail", [-60, -26])
def test_so_does_one_of_a_slot(backend, shape, tail, cuts, options):
    logits = np.full(shape, tail, np.float32)
    logits[:, [5, 1500, 4000, -1]] = 0
    assert_slots_as_reference(backend, logits, [{"top_p": 0.5, **cuts}], 3, **options)


def test_penalties_that_sink_every_token_of_a_guess(backend, shape):
    logits = np.random.default_rng(0).standard_normal(shape[1], np.float32)
    cuts = [{"temperature": 0}, {"top_k": 20}, {"min_p": 0.5}, {"top_p": 0.1}]
    requests = [{"repetition_penalty": 100, **cut} for cut in cuts]
    rows = np.tile(logits, (min(shape[0], 4), 1))
    assert_slots_as_reference(backend, rows, requests, prompt=logits.argsort()[-600:])


@pytest.mark.parametrize("options", [{"dry_multiplier": 0.8}, {"no_repeat_ngram_size": 4}], ids=str)
def test_a_long_history_is_followed_alike_by_a_whole_cluster(backend, shape, options):
    """Few tokens are likely, so each step finds repeats all along the history."""
    rows, vocab = shape
    random = np.random.default_rng(0)
    prompt = random.integers(24, size=17_000)
    logits = random.standard_normal(vocab, np.float32) + 12 * (np.arange(vocab) < 24)
    slots = list(range(min(rows, 2)))

    def steps(on):
        sampler, row = on.sampler(vocab, 2, None), on.put(logits.astype(np.float32))
        sampler.start_many(
            slots,
            [Params(seed=1, bad_words=[[3, 4]], **options)] * len(slots),
            [prompt] * len(slots),
        )
        batch = on.repeat(logits, rows)
        for _ in range(4):
            tokens = sampler.sample(batch, slots + [-1] * (rows - len(slots))).tokens
            yield host(tokens).tolist(), host(sampler.process(row, [0]))[0, :24].tolist()

    assert list(steps(backend)) == list(steps(REFERENCE))
