"""The token is the one that docs/noise.md defines, and depends on nothing else."""

import numpy as np
import pytest

import noise
from harness import MODES, assert_same_bits, host, kept_tokens, listed, pack_mask
from oracle import EMPTY, Request, Step
from workloads import (
    columns,
    extreme_row,
    pick,
    random_batch,
    random_cuts,
    random_request,
    random_row,
)


def test_philox_gives_the_published_answers():
    """Two of Random123's known answers for Philox4x32-10."""
    zeros = noise.philox([0] * 4, [0, 0])
    assert zeros.ravel().tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    pi = noise.philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0])
    assert pi.ravel().tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize(("vocab", "rows"), [(31, 100), (1025, 100), (50257, 12), (262208, 3)])
def test_the_page_predicts_the_tokens_of_random_requests(backend, vocab, rows):
    logits, requests, mask = random_batch(np.random.default_rng(vocab), vocab, rows)
    steps = [Step(*row) for row in zip(logits, requests, mask, strict=True)]
    out = backend.serving(vocab, requests).sample(
        backend.put(logits), list(range(rows)), mask=backend.put(pack_mask(mask))
    )
    assert listed(out.tokens) == [0 if s.status & EMPTY else noise.predict(s) for s in steps]


@pytest.mark.parametrize("make_row", [extreme_row, lambda rng, n: random_row(rng, n, "flat")])
def test_the_page_predicts_the_tokens_of_calls_without_slots(backend, make_row):
    rng = np.random.default_rng(1)
    logits = np.stack([make_row(rng, 200) for _ in range(100)])
    settings, positions = [random_cuts(rng, 200) for _ in logits], rng.integers(2**63, size=100)
    keywords = columns(backend, settings)
    out = backend.sample(backend.put(logits), positions=backend.put(positions), **keywords)
    steps = map(Step, logits, map(Request, settings))
    assert listed(out.tokens) == list(map(noise.predict, steps, positions.tolist()))


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (2**64 - 1, 2**63 - 1), (12345, 2**32)])
def test_the_noise_is_right_to_the_last_bit(backend, seed, position):
    """With each logit set to the log of its own noise, all scores tie at 0, and one ulp wins."""
    vocab = 300
    noises = noise.noise(seed, position, noise.DRAW, np.arange(vocab))
    tied = noise.log(noises)
    ahead = np.where(np.eye(vocab), np.nextafter(tied, np.float32(np.inf)), tied)
    out = backend.sample(backend.put(np.vstack([ahead, tied])), seed=seed, positions=position)
    assert listed(out.tokens) == [*range(vocab), noises.argmin()]


def neighbours(value, count):
    """The float32 values around `value`."""
    return (np.float32([value]).view(np.int32) + np.arange(-count, count + 1, dtype="i")).view("f")


@pytest.mark.parametrize("vocab", [5, 200, 9001])
def test_top_p_is_right_to_the_last_bit(backend, vocab):
    rng, cases = np.random.default_rng(vocab), []
    for _ in range(10):
        row, temperature = random_row(rng, vocab, pick(rng, ["flat", "peaked"])), rng.uniform(1, 3)
        mass = np.cumsum(noise.masses(np.sort(row)[::-1], temperature))
        share = mass[np.searchsorted(mass[:-2], rng.random() * mass[-1])] / mass[-1]
        for top_p in np.minimum(neighbours(share, 1), 1).tolist():
            cases.append(Step(row, Request({"temperature": temperature, "top_p": top_p})))
    sampler = backend.serving(vocab, [step.request for step in cases])
    out = sampler.sample(backend.put([s.logits for s in cases]), list(range(30)), kept=True)
    assert listed(out.kept_count) == [len(noise.kept(step)) for step in cases]


def test_min_p_is_right_to_the_last_bit(backend):
    rng = np.random.default_rng(2)
    for min_p, temperature, top in rng.uniform(0.01, 0.99, (40, 3)).tolist():
        row = np.float32([top, *neighbours(top + temperature * np.log(min_p), 200)])
        params = {"min_p": min_p, "temperature": temperature}
        processed = backend.started(len(row), **params).process(backend.put([row]), [0])
        assert kept_tokens(processed[0]) == sorted(noise.kept(Step(row, Request(params))))


def test_the_page_predicts_rejection_sampling(backend):
    rng, vocab, count = np.random.default_rng(3), 70, 100
    logits = rng.standard_normal((count, 3, vocab), np.float32)
    requests = [random_request(rng, rows[0], history=6) for rows in logits]
    probs = np.exp(logits[:, :2]) * (rng.random((count, 2, vocab)) < 0.8)
    probs /= probs.sum(axis=2, keepdims=True)
    drafts = np.array([[rng.choice(vocab, p=row) for row in rows] for rows in probs])
    sampler = backend.serving(vocab, requests)
    out = sampler.verify(
        backend.put(logits), list(range(count)), backend.put(drafts), draft_probs=backend.put(probs)
    )
    for slot, request in enumerate(requests):
        for row, draft, q in zip(
            logits[slot], [*drafts[slot], None], [*probs[slot], None], strict=True
        ):
            step = Step(row, request)
            if step.status & EMPTY:
                break
            token = noise.predict_rejection_sampling(step, draft, q)
            request.output.append(token)
            if token != draft or token in request["stop_tokens"]:
                break
        assert sampler.history(slot).output == request.output
    assert host(out.accepted).sum() > 10


@pytest.mark.parametrize("mode", MODES)
def test_results_have_the_same_bits_whatever_the_batch_the_threads_and_n(backend, mode):
    rng, vocab, rows = np.random.default_rng(MODES.index(mode)), 20011, 8
    logits, requests, mask = random_batch(rng, vocab, rows)
    logits, mask = backend.put(logits), backend.put(pack_mask(mask))
    one_thread, threads = (backend.serving(vocab, requests, threads=n) for n in (1, 3))

    def results(sampler, slots, n):
        indices = backend.put(slots)
        rows = {"logits_rows": indices, "mask": mask, "mask_rows": indices, "append": False}
        out = sampler.sample(logits, indices, **rows, logprobs=n, logprobs_mode=mode, entropy=True)
        fields = (out.tokens, out.rank, out.logprob, out.entropy, out.top_logprobs[:, 0])
        return np.float32([host(field) for field in fields]).T

    alone = np.concatenate([results(one_thread, [slot], 1) for slot in range(rows)])
    shuffled = rng.integers(rows, size=300 if backend.device == "cuda" else 12)
    assert_same_bits(results(one_thread, np.arange(rows), 256), alone)
    assert_same_bits(results(threads, shuffled, 5), alone[shuffled])
    assert_same_bits(results(threads, [2], 20), alone[[2]])
