"""Seeded random rows, masks and requests, chosen so that the rules interact."""

import numpy as np

from oracle import CONVENTIONS, FLT_MAX, Request

ROW_KINDS = ("peaked", "flat", "tied", "equal", "sorted", "wide", "zeros", "holes", "nonfinite")


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_row(rng, vocab, kind=None):
    kind = kind or pick(rng, ROW_KINDS + ("peaked",) * 3)
    row = rng.standard_normal(vocab, np.float32)
    if kind == "peaked":
        leaders = rng.choice(vocab, min(200, 1 + vocab // 4), replace=False)
        row *= 2.5
        row[leaders] = 22 - 2.2 * np.log(1 + np.arange(len(leaders))) + 0.12 * row[leaders]
    elif kind == "tied":
        row = np.round(2 * row)
    elif kind == "equal":
        row[:] = pick(rng, [0, -7.5, 21.375, 1e4])
    elif kind == "sorted":
        row = np.sort(3 * row)[:: pick(rng, [1, -1])].copy()
    elif kind == "wide":
        row *= pick(rng, [30, 3000])
    elif kind == "zeros":
        row = np.where(row > 0, np.copysign(0, row - 0.7), row)
    elif kind == "holes":
        row[rng.random(vocab) < 0.8] = -np.inf
    elif kind == "nonfinite":
        row[rng.integers(vocab, size=4)] = rng.choice([np.nan, np.nan, np.inf, -np.inf], 4)
    return row.astype(np.float32)


def extreme_row(rng, vocab):
    """Values at which float32 overflows, underflows or cannot tell neighbours apart."""
    magnitudes = [FLT_MAX, FLT_MAX / 3, 1e30, 1e17, 1, 1e-38, 1e-44, 0]
    chosen = rng.choice(magnitudes, 2)
    return (rng.choice(chosen, vocab) * rng.choice([-1, 1, 0.75], vocab)).astype(np.float32)


def random_mask(rng, width):
    return rng.random(width) < pick(rng, [1, 1, 0.99, 0.5, 0.5, max(0.001, 3 / width)])


def likely_tokens(rng, row, count):
    """Tokens with repeats, half of them among the row's leaders, where an edit changes results."""
    leaders = np.argpartition(-np.nan_to_num(row), min(23, len(row) - 1))[:24]
    anywhere = rng.integers(len(row), size=count)
    return np.where(rng.random(count) < 0.5, rng.choice(leaders, count), anywhere).tolist()


def random_cuts(rng, vocab):
    """The parameters that the call without slots takes too."""
    top_ks = [1, 2, 5, 50, 257, 1000, 20000, max(1, vocab - 1), vocab, vocab + 1]
    return {
        "temperature": pick(rng, [0, 9e-6, 1e-5, 0.05, 0.7, 0.7, 1, 1, 1.5, 40]),
        "top_k": pick(rng, top_ks) if rng.random() < 0.5 else pick(rng, [0, -1]),
        "top_p": pick(rng, [0, 0.3, 0.9, 0.95, 0.999, rng.random(), 1, 1, 1, 1]),
        "min_p": pick(rng, [1, 0.3, 0.05, 0.05, 1e-4, 1e-20, 0, 0, 0, 0, 0, 0]),
        "convention": pick(rng, list(CONVENTIONS)),
        "seed": int(rng.integers(2**64, dtype=np.uint64)),
    }


def random_request(rng, row, history=200):
    params = random_cuts(rng, len(row))
    prompt, output = (likely_tokens(rng, row, rng.integers(history + 1)) for _ in range(2))
    biased = likely_tokens(rng, row, 16)
    optional = {
        "repetition_penalty": (0.5, pick(rng, [0.6, 1.1, 1.3, 2])),
        "frequency_penalty": (0.5, rng.uniform(-1, 2)),
        "presence_penalty": (0.5, rng.uniform(-2, 2)),
        "penalty_window": (0.4, int(rng.integers(len(prompt) + len(output) + 3))),
        "logit_bias": (0.5, {t: pick(rng, [-np.inf, 12, *rng.normal(0, 3, 6)]) for t in biased}),
        "allowed_tokens": (0.15, likely_tokens(rng, row, pick(rng, [1, 10, 300]))),
        "stop_tokens": (0.5, likely_tokens(rng, row, 3)),
        "min_tokens": (0.6, max(0, len(output) + int(rng.integers(-1, 4)))),
    }
    params |= {name: value for name, (chance, value) in optional.items() if rng.random() < chance}
    return Request(params, prompt, output)


def random_batch(rng, vocab, rows, history=200):
    """Logits, a request for each row, and a mask as booleans over whole words."""
    logits = np.stack([random_row(rng, vocab) for _ in range(rows)])
    requests = [random_request(rng, row, history) for row in logits]
    mask = np.stack([random_mask(rng, -(-vocab // 32) * 32) for _ in range(rows)])
    return logits, requests, mask


def columns(backend, settings):
    """A list of `random_cuts` as per-row arrays for nextok.sample and nextok.score."""
    dtypes = {"temperature": np.float32, "top_p": np.float32, "min_p": np.float32, "top_k": int}
    arrays = {name: np.array([row[name] for row in settings], t) for name, t in dtypes.items()}
    arrays["seed"] = np.array([row["seed"] for row in settings], np.uint64).view(np.int64)
    keywords = {name: backend.put(array) for name, array in arrays.items()}
    return keywords | {"convention": [row["convention"] for row in settings]}
