"""Each rule about slots, shown on a small example. test_slot_model.py mixes them at random."""

import numpy as np
import pytest

from harness import host, kept_tokens, listed, only, pack_mask
from nextok import Params
from oracle import Request, Step

VOCAB = 50
STEPS = np.random.default_rng(0).standard_normal((12, VOCAB)).astype(np.float32)
PENALISED = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.3}


def generate(backend, sampler, slot, steps=STEPS):
    return [listed(sampler.sample(backend.put(row), [slot]).tokens)[0] for row in steps]


def test_a_full_slot_drops_its_oldest_tokens_and_keeps_counting(backend):
    request = Request({"seed": 4, "penalty_window": 3, **PENALISED}, [7, 8])
    small, large = (backend.serving(VOCAB, [request], max_history=size) for size in (3, 64))
    tokens = generate(backend, small, 0)
    assert tokens == generate(backend, large, 0)
    assert (small.history(0).prompt, small.history(0).output) == ([], tokens[-3:])


@pytest.mark.parametrize("max_history", [5, 64])
def test_history_resumes_a_request_exactly(backend, max_history):
    params = Params(min_tokens=9, stop_tokens=[1], logit_bias={1: 9}, **PENALISED)
    first, second = (backend.sampler(VOCAB, 2, max_history) for _ in range(2))
    first.start(0, params, prompt=[7, 8])
    generate(backend, first, 0, STEPS[:6])
    saved = first.history(0)
    second.start(1, saved.params, saved.prompt, saved.output)
    assert generate(backend, second, 1) == generate(backend, first, 0)
    assert second.history(1) == first.history(0)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_negative_ids_are_padding(backend, dtype):
    sampler = backend.sampler(VOCAB, slots=2, max_history=6)
    sampler.start(0, Params(), prompt=[-1] * 9 + [4, -100, 5], output=np.array([-1, 6], dtype))
    sampler.start(1, Params(), prompt=backend.put(np.array([-1, 3, -7], dtype)))
    tokens = backend.put(np.array([[-1, 7, 8], [9, -2, -1]], dtype))
    sampler.append(backend.put(np.array([0, 1], dtype)), tokens)
    sampler.append([0, -1, 1], [-1, 1, 2])
    held = [(h.prompt, h.output) for h in map(sampler.history, (0, 1))]
    assert held == [([4, 5], [6, 7, 8]), ([3], [9, 2])]


def test_start_leaves_nothing_behind_and_touches_no_other_slot(backend):
    busy = {"logit_bias": {1: 3}, "allowed_tokens": [1, 2, 3], "stop_tokens": [2], "min_tokens": 9}
    request = Request({"seed": 1, **busy, **PENALISED}, [1, 2, 4], [3, 3, 5])
    sampler, logits = backend.serving(VOCAB, [request] * 3), backend.repeat(STEPS[0], 3)
    before = listed(sampler.process(logits, [0, 1, 2]))
    sampler.start(1, Params(seed=2, min_tokens=9, **PENALISED))
    assert listed(sampler.process(logits, [0, 1, 2])) == [before[0], STEPS[0].tolist(), before[2]]
    fresh = backend.started(VOCAB, seed=2, **PENALISED)
    assert generate(backend, sampler, 1) == generate(backend, fresh, 0)


def test_rewind_restores_the_penalties_and_the_noise(backend):
    sampler = backend.started(VOCAB, prompt=[1, 2], **PENALISED)
    tokens = generate(backend, sampler, 0)
    sampler.rewind([0], 5)
    assert sampler.history(0).output == tokens[:-5]
    assert generate(backend, sampler, 0, STEPS[-5:]) == tokens[-5:]
    sampler.rewind([0], 1000)
    assert (sampler.history(0).prompt, sampler.history(0).output) == ([1, 2], [])
    assert generate(backend, sampler, 0) == tokens


@pytest.mark.parametrize("window", [-1, 700])
def test_long_appends_and_rewinds(backend, window):
    rng, capacity = np.random.default_rng(1), 5000
    request = Request({"penalty_window": window, **PENALISED}, prompt=[1, 2, 3])
    sampler, row = backend.serving(9001, [request], capacity), rng.standard_normal(9001, np.float32)
    for appended, rewound in [(4000, 3), (30, 3900), (20000, 1), (1, 4500), (100, 900), (40, 0)]:
        tokens = rng.integers(9001, size=appended).tolist()
        sampler.append([0], [tokens])
        sampler.rewind([0], rewound)
        request.dropped = max(request.dropped, request.length + appended - capacity)
        request.output += tokens
        del request.output[len(request.output) - rewound :]
        request.dropped = min(request.dropped, request.length)
        assert sampler.history(0).output == request.output[max(0, request.dropped - 3) :]
        edited = sampler.process(backend.put(row), [0], edits_only=True)
        np.testing.assert_array_equal(host(edited)[0], Step(row, request).edited)


def test_fork_takes_a_fresh_seed_unless_given_one(backend):
    sampler = backend.started(VOCAB, prompt=[1], output=[2], seed=9, **PENALISED)
    seeds = {9}
    for _ in range(3):
        sampler.fork(0, 1)
        seeds.add(sampler.history(1).params.seed)
    assert len(seeds) == 4
    sampler.fork(0, 1, seed=9)
    assert generate(backend, sampler, 1) == generate(backend, sampler, 0)


def test_update_replaces_only_what_it_is_given(backend):
    sampler = backend.started(VOCAB, prompt=[1], output=[2], seed=9, top_k=3)

    def state():
        history = sampler.history(0)
        return history.params.seed, history.params.top_k, history.prompt, history.output

    sampler.update(0, prompt=[5, 6])
    assert state() == (9, 3, [5, 6], [2])
    sampler.update(0, Params(top_k=4))
    assert state() == (9, 4, [5, 6], [2])
    sampler.update(0, output=[])
    assert state() == (9, 4, [5, 6], [])
    sampler.update(0, Params(seed=0), prompt=[])
    assert state() == (0, 0, [], [])


def test_seeds(backend):
    sampler = backend.sampler(VOCAB, slots=7)
    sampler.start_many(list(range(6)), [Params(seed=s) for s in (0, 0, -5, 2**64 - 5, None, None)])
    sampler.start(6, Params(seed=sampler.history(5).params.seed))
    zero, again, negative, complement, one, other, copy = (
        generate(backend, sampler, slot) for slot in range(7)
    )
    assert zero == again != negative == complement
    assert one != other == copy


def test_positions_replace_the_output_length_only_in_the_noise(backend):
    logits = backend.repeat(np.zeros(VOCAB), 12)
    tokens = generate(backend, backend.started(VOCAB, prompt=[3, 4]), 0, np.zeros_like(STEPS))
    sampler = backend.started(VOCAB, output=[1] * 5)
    out = sampler.sample(logits, [0] * 12, positions=backend.put(np.arange(12)), append=False)
    assert listed(out.tokens) == tokens
    sampler = backend.started(2, temperature=0, min_tokens=1, stop_tokens=[0])
    assert listed(sampler.sample(backend.put([[9.0, 0.0]]), [0], positions=50).tokens) == [1]


def test_lists_are_copied(backend):
    prompt, allowed, bias = np.array([1, 2]), [1, 2, 3], {3: 1.0}
    params = Params(allowed_tokens=allowed, logit_bias=bias, repetition_penalty=2)
    sampler = backend.sampler(4)
    sampler.start(0, params, prompt=prompt)
    prompt[:], allowed[0], bias[3] = 0, 0, 5.0
    assert listed(sampler.process(backend.put([[4.0] * 4]), [0])) == [[-np.inf, 2, 2, 5]]


def test_rows_choose_their_logits_and_their_mask(backend):
    sampler = backend.serving(VOCAB, [Request({"temperature": 0})] * 4)
    logits, mask = (
        backend.put(STEPS[:3]),
        backend.put(pack_mask([only([t], VOCAB) for t in (8, 40)])),
    )
    rows = {"logits_rows": backend.put([2, 2, 0, 1]), "mask_rows": backend.put([-1, 1, -1, 0])}
    out = sampler.sample(logits, [3, 2, 1, 0], mask=mask, **rows)
    assert listed(out.tokens) == [STEPS[2].argmax(), 40, STEPS[0].argmax(), 8]
    assert [sampler.history(slot).output for slot in (3, 2, 1, 0)] == listed(out.tokens[:, None])
    processed = sampler.process(logits, [3, 2, 1, 0], mask=mask, **rows)
    assert [len(kept_tokens(row)) for row in processed] == [VOCAB, 1, VOCAB, 1]


def test_process_changes_no_slot(backend):
    sampler = backend.started(VOCAB, output=[1], **PENALISED)
    before = sampler.history(0)
    first, second = host(sampler.process(backend.repeat(STEPS[0], 2), [0, 0]))
    assert first.tolist() == second.tolist() != STEPS[0].tolist()
    assert sampler.history(0) == before


def test_the_largest_vocabulary(backend):
    vocab = 4_194_304
    row = np.full(vocab, -np.inf, np.float32)
    row[[0, -2, -1]] = 1, 2, 3
    sampler = backend.started(vocab, output=[vocab - 1], presence_penalty=1.5, top_k=1)
    out = sampler.sample(backend.put(row), [0], logprobs=3)
    assert (listed(out.tokens), listed(out.top_tokens)) == (
        [vocab - 2],
        [[vocab - 1, vocab - 2, 0]],
    )
