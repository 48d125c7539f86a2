"""Drawn tokens have the stated distribution, over seeds and over positions."""

import numpy as np
import pytest

from harness import assert_distributed, host
from oracle import Request, Step

DRAWS = 20_000


def spread(vocab, values):
    row = np.full(vocab, -np.inf, np.float32)
    row[list(values)] = list(values.values())
    return row


NORMAL = np.random.default_rng(0).standard_normal(70).astype(np.float32)
CASES = {
    "within one block": (NORMAL[:32], {}),
    "across blocks": (NORMAL, {"temperature": 0.8}),
    "one lane of many blocks": (spread(161, {32 * b: 0.4 * b for b in range(6)}), {}),
    "a lone token against a full block": (np.float32([0] * 32 + [3]), {}),
    "top-k": (NORMAL, {"top_k": 9, "temperature": 2}),
    "top-p": (NORMAL, {"top_p": 0.8}),
    "top-p that rejects most winners": (NORMAL / 10, {"top_p": 0.1}),
    "min-p": (NORMAL, {"min_p": 0.2}),
    "all cuts": (NORMAL, {"top_k": 30, "top_p": 0.9, "min_p": 0.02, "convention": "sglang"}),
    "cuts before temperature": (
        NORMAL,
        {"top_p": 0.7, "temperature": 4, "convention": "llama_cpp"},
    ),
    "equal huge logits": (np.full(40, 1e17, np.float32), {}),
    "equal logits at the limit": (np.full(40, -3.4e38, np.float32), {"temperature": 1e-5}),
    "infinite logits": (spread(70, {1: np.inf, 2: 50, 30: np.inf, 69: np.inf}), {}),
}


def draw(backend, row, over, draws=DRAWS, **params):
    counter = backend.put(np.arange(draws))
    keys = (
        {"seed": counter, "positions": 3} if over == "seeds" else {"seed": 7, "positions": counter}
    )
    return host(backend.sample(backend.repeat(row, draws), **keys, **params).tokens)


@pytest.mark.parametrize("over", ["seeds", "positions"])
@pytest.mark.parametrize("name", CASES)
def test_draws(backend, name, over):
    row, params = CASES[name]
    expected = Step(row, Request(params)).drawn_from().probabilities
    assert_distributed(draw(backend, row, over, **params), expected)


@pytest.mark.parametrize("over", ["seeds", "positions"])
def test_rare_tokens(backend, over):
    """Rare tokens beside the leader and in a block of their own, each with a cell to itself."""
    chances = {0: 1, 1: 1e-3, 17: 1e-4, 31: 3e-5, 32: 2e-4, 33: 3e-5}
    row = spread(34, {token: np.log(chance) for token, chance in chances.items()})
    assert_distributed(draw(backend, row, over, draws=300_000), np.exp(row.astype(np.float64)))


@pytest.mark.parametrize("over", ["seeds", "positions"])
def test_neighbouring_draws_are_independent(backend, over):
    chances = np.array([0.4, 0.3, 0.2, 0.1])
    tokens = draw(backend, np.log(chances), over)
    assert_distributed(4 * tokens[::2] + tokens[1::2], np.outer(chances, chances))


@pytest.mark.parametrize("key", ["seed", "positions"])
def test_the_high_half_of_a_key_counts(backend, key):
    keys = {"seed": 5, "positions": 5, key: backend.put(np.arange(2000) << 32)}
    tokens = backend.sample(backend.repeat(np.zeros(8), 2000), **keys).tokens
    assert_distributed(host(tokens), np.ones(8))


def test_slots_draw_from_edited_values_as_their_position_advances(backend):
    """The penalty sees only the last token, so each step's distribution is known."""
    params = {"presence_penalty": 1.5, "penalty_window": 1, "logit_bias": {2: 1}, "top_k": 4}
    requests = [Request({**params, "seed": seed}, output=[0]) for seed in range(200)]
    sampler = backend.serving(5, requests)
    logits, slots = backend.repeat(NORMAL[:5], 200), backend.put(np.arange(200))
    chains = np.stack([host(sampler.sample(logits, slots).tokens) for _ in range(100)])
    for last in range(5):
        expected = Step(NORMAL[:5], Request(params, output=[last])).drawn_from().probabilities
        assert_distributed(chains[1:][chains[:-1] == last], expected)


def test_rows_without_a_seed_each_get_their_own(backend):
    """Unseeded, so no chi-square: a right sampler fails this less than once in 10^20 runs."""
    logits = backend.repeat(np.zeros(16), 1000)
    first, second = (host(backend.sample(logits).tokens) for _ in range(2))
    assert set(first) == set(range(16))
    assert (first != second).sum() > 800
