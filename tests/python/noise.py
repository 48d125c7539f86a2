"""docs/noise.md in NumPy, written from that page alone. It predicts every drawn token."""

import numpy as np

from oracle import CONVENTIONS

f32, f64 = np.float32, np.float64
DRAW, ACCEPTANCE, RESIDUAL, XTC = 0, 2, 3, 4


def constants(text):
    return [f32(float.fromhex(word)) for word in text.split()]


LN2, SQRT_HALF, TWICE_LOG2E = constants("0x1.62e430p-1 0x1.6a09e6p-1 0x1.715476p+1")
LOG_COEFFICIENTS = constants(
    "0x1.65c77ep-4 -0x1.250498p-3 0x1.318522p-3 -0x1.535d30p-3 0x1.98d2c0p-3"
    " -0x1.00049ap-2 0x1.5556f4p-2 -0x1.fffffap-2"
)
EXP2_COEFFICIENTS = constants(
    "0x1.5bba16p-10 0x1.3cea88p-7 0x1.c6b752p-5 0x1.ebf9bcp-3 0x1.62e42ap-1 0x1p0"
)


def fma(a, b, c):
    """The product is exact in float64. Rounding the sum to odd makes the second rounding right."""
    product, c = np.atleast_1d(f64(a) * f64(b)), f64(c)
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    odd = np.nextafter(total, np.copysign(np.inf, error))
    return f32(np.where((error != 0) & (total.view(np.int64) & 1 == 0), odd, total))


def polynomial(coefficients, x):
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def near_zero(f):
    return fma(polynomial(LOG_COEFFICIENTS, f) * f, f, f)


def split(x):
    m, e = np.frexp(x)
    return f32(e - (m < SQRT_HALF)), np.where(m < SQRT_HALF, m + m, m)


def log(x):
    e, m = split(x)
    return fma(e, LN2, near_zero(m - f32(1)))


def exponential(high, fraction):
    u = np.minimum((f32(high) + fraction) * f32(2**-32), f32(1 - 2**-24))
    e, m = split(f32(1) - u)
    return -fma(e, LN2, near_zero(np.where(e == 0, -u, m - f32(1))))


def philox(counter, key):
    """Philox4x32-10. The counter's four words may be arrays."""
    a, b, c, d = np.broadcast_arrays(*(np.atleast_1d(np.uint64(word)) for word in counter))
    low, half = np.uint64(2**32 - 1), np.uint64(32)
    for i in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        k0, k1 = np.uint64([key[0] + i * 0x9E3779B9, key[1] + i * 0xBB67AE85]) & low
        a, b, c, d = (second >> half) ^ b ^ k0, second & low, (first >> half) ^ d ^ k1, first & low
    return np.uint32([a, b, c, d])


def words(seed, position, purpose, part, index):
    seed %= 2**64
    counter = (index, 4 * purpose + part, position % 2**32, position >> 32)
    return philox(counter, (seed % 2**32, seed >> 32))


def noise(seed, position, purpose, tokens):
    key, blocks = (seed, position, purpose), tokens // 32
    high = np.choose(blocks % 4, words(*key, 0, blocks // 4))
    low, lane = words(*key, 1, blocks)[:2]
    least = exponential(high, (f32(low) + f32(0.5)) * f32(2**-32)) / f32(32)
    extra = exponential(np.choose(tokens % 4, words(*key, 2, tokens // 4)), f32(0.5))
    return np.where(tokens % 32 == lane % 32, least, least + extra)


def coin(seed, position, purpose=ACCEPTANCE):
    high, low = words(seed, position, purpose, 3, 0)[:2, 0].tolist()
    return ((high << 32 | low) >> 11) * 2.0**-53


def weights(ranked_values, temperature):
    with np.errstate(over="ignore"):
        gaps = fma(ranked_values, 0.5, f32(-0.5) * ranked_values[0])
        x = np.maximum(gaps * (TWICE_LOG2E / f32(temperature)), f32(-64))
    n = np.rint(x)
    return np.ldexp(polynomial(EXP2_COEFFICIENTS, x - n), n.astype(int) + 40)


def masses(ranked_values, temperature):
    return np.rint(weights(ranked_values, temperature)).astype(np.int64)


def kept(step):
    """The tokens that an oracle.Step keeps, in rank order, with every boundary decided exactly."""
    request, values, temperature = step.request, step.edited[step.order], 1.0
    for name in CONVENTIONS[request["convention"]].cuts.split():
        if name == "T":
            temperature = step.temperature
        elif name == "top_k" and request["top_k"] > 0:
            values = values[: request["top_k"]]
        elif name == "min_p" and request["min_p"] > 0:
            values = values[
                f64(values) >= f64(values[0]) + temperature * f64(log(request["min_p"]))
            ]
        elif name == "top_p" and request["top_p"] < 1:
            mass = masses(values, temperature)
            limit = max(1, int(np.ceil(f64(request["top_p"]) * f64(mass.sum()))))
            values = values[np.cumsum(mass) - mass < limit]
    return step.order[: len(values)]


def race(step, tokens, noises):
    scores = f64(step.edited[tokens]) * (1 / step.temperature) - f64(log(noises))
    return int(tokens[np.lexsort((tokens, noises, -scores))[0]])


def predict(step, position=None):
    if step.greedy:
        return int(step.order[0])
    position = len(step.request.output) if position is None else position
    tokens = kept(step)
    return race(step, tokens, noise(step.request["seed"], position, DRAW, tokens))


def predict_rejection_sampling(step, draft, draft_probs):
    """The token that follows. `draft` is None at a position that has none."""
    if step.greedy:
        return int(step.order[0])
    seed, position, tokens = step.request["seed"], len(step.request.output), kept(step)
    noises = noise(seed, position, RESIDUAL, tokens)
    if draft is None:
        return race(step, tokens, noises)
    values, q = step.edited[tokens], draft_probs[tokens]
    p = weights(values, step.temperature) / f32(masses(values, step.temperature).sum())
    if (coin(seed, position) * f64(q) < f64(p))[tokens == draft].any():
        return draft
    with np.errstate(all="ignore"):
        divisor = np.where(q > 0, f32(1) - q / p, f32(1))
    left = divisor > 0
    if not left.any():
        return race(step, tokens, noises)
    return race(step, tokens[left], noises[left] / divisor[left])
