"""On CUDA, calls are ordered on the caller's stream and one graph serves changing requests."""

import numpy as np
import pytest

import nextok
from harness import Backend, assert_close, host, listed, pack_mask
from oracle import BAD_INPUT, BAD_SLOT, Request
from workloads import likely_tokens, random_batch, random_request, random_row, with_other_samplers

torch = pytest.importorskip("torch", reason="the CUDA tests hold their arrays in PyTorch")

REFERENCE = Backend("reference", "cpu")
VOCAB, SLOTS = 5003, 8


def capture(function):
    """A graph of `function`, with no warm-up call, and what it returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def refill(buffers, **arrays):
    for name, array in arrays.items():
        buffers[name].copy_(torch.from_numpy(np.asarray(array)))


def keep_busy():
    """Holds the current stream for some milliseconds, so that work outside its order runs first."""
    torch.cuda._sleep(20_000_000)


class Twins:
    """A CUDA sampler, and a reference one that is told the same and never sees a graph."""

    def __init__(self, cuda, rng):
        self.rng = rng
        self.rows = np.stack([random_row(rng, VOCAB, "peaked") for _ in range(SLOTS)])
        requests = [random_request(rng, row, history=10) for row in self.rows]
        self.gpu, self.cpu = (on.serving(VOCAB, requests, 32) for on in (cuda, REFERENCE))

    def change_requests(self):
        """Only here do the samplers of docs/samplers.md come in, so a graph has not seen them."""
        started, forked, updated = self.rng.permutation(SLOTS)[:3].tolist()
        make = with_other_samplers if self.rng.random() < 0.6 else random_request
        new, changed = (make(self.rng, self.rows[s], 10) for s in (started, updated))
        for sampler in (self.gpu, self.cpu):
            sampler.start(started, nextok.Params(**new.params), new.prompt, new.output)
            sampler.fork(started, forked, seed=forked)
            sampler.update(updated, nextok.Params(**changed.params))

    def random_slots(self):
        return np.where(self.rng.random(SLOTS) < 0.2, -1, self.rng.permutation(SLOTS))

    def assert_agree(self, on_gpu, on_cpu, *more_fields):
        for name in ("tokens", "status", "rank", "top_tokens", *more_fields):
            assert listed(getattr(on_gpu, name)) == listed(getattr(on_cpu, name)), name
        assert_close(*(np.nan_to_num(host(out.logprob), nan=1) for out in (on_gpu, on_cpu)))
        for slot in range(SLOTS):
            assert self.gpu.history(slot) == self.cpu.history(slot)


def test_one_graph_of_rewind_append_and_sample_serves_changing_requests(cuda):
    rng = np.random.default_rng(0)
    twins = Twins(cuda, rng)

    def inputs():
        logits, _, mask = random_batch(rng, VOCAB, SLOTS, history=0)
        return {
            "logits": logits,
            "slots": twins.random_slots(),
            "mask": pack_mask(mask),
            "mask_rows": rng.integers(-1, SLOTS, SLOTS),
            "append": rng.random(SLOTS) < 0.8,
            "counts": rng.integers(3, size=SLOTS),
            "forced": rng.integers(-VOCAB // 2, VOCAB, (SLOTS, 3)),
        }

    def step(sampler, counts, forced, **batch):
        sampler.rewind(batch["slots"], counts)
        sampler.append(batch["slots"], forced)
        return sampler.sample(**batch, logprobs=3, kept=True)

    buffers = {name: cuda.put(array) for name, array in inputs().items()}
    graph, out = capture(lambda: step(twins.gpu, **buffers))
    for _ in range(30):
        twins.change_requests()
        arrays = inputs()
        refill(buffers, **arrays)
        graph.replay()
        twins.assert_agree(out, step(twins.cpu, **arrays), "kept_count", "kept_mask")


def test_one_graph_of_tokens_alone_serves_samplers_that_keep_state(cuda):
    """Tokens alone have their own code, and these slots take their room after the capture."""
    twins = Twins(cuda, np.random.default_rng(4))
    logits, slots = cuda.put(twins.rows), cuda.put(np.arange(SLOTS))
    graph, out = capture(lambda: twins.gpu.sample(logits, slots))
    for _ in range(25):
        twins.change_requests()
        for _ in range(4):
            graph.replay()
            expected = twins.cpu.sample(twins.rows, np.arange(SLOTS))
            assert listed(out.tokens) == listed(expected.tokens)
            assert listed(out.status) == listed(expected.status)
        for slot in range(SLOTS):
            assert twins.gpu.history(slot) == twins.cpu.history(slot)


@pytest.mark.parametrize("options", [{}, {"logprobs": 0, "logprobs_mode": "processed"}], ids=str)
def test_a_graph_with_the_short_kernel_serves_the_rows_that_it_leaves(cuda, options):
    """It is captured with no request, and a row's vocabulary is wide enough for a cluster."""
    rng, vocab = np.random.default_rng(5), 20_000
    requests = [
        {"top_k": 5},
        {"top_p": 0.8},
        {"typical_p": 0.5},
        {"top_k": 500},
        {"temperature": 0},
    ]
    requests += [{"dry_multiplier": 1}, {"allowed_tokens": [3, 9]}, {"presence_penalty": -1}, {}]
    slots = np.array([*range(len(requests)), -1, len(requests)])  # padding, and a stopped one
    rows = 3 * rng.standard_normal((len(slots), vocab), np.float32)
    rows[-3, 7] = np.nan
    gpu, cpu = (on.sampler(vocab, len(slots)) for on in (cuda, REFERENCE))
    arrays = cuda.put(rows), cuda.put(slots)
    graph, out = capture(lambda: gpu.sample(*arrays, **options))
    for sampler in (gpu, cpu):
        sampler.start_many(slots[:-2], [nextok.Params(seed=1, **each) for each in requests])
    for _ in range(4):
        graph.replay()
        expected = cpu.sample(rows, slots, **options)
        for name in ("tokens", "status", "logprob") if options else ("tokens", "status"):
            np.testing.assert_array_equal(host(getattr(out, name)), getattr(expected, name))


def test_a_token_table_grows_under_the_short_kernel(cuda):
    """Only the step's kernel can rebuild it, which is due after 8,192 tokens."""
    row = np.random.default_rng(6).standard_normal(20_000, np.float32)
    histories = []
    for on in (cuda, Backend(None, "cpu")):
        sampler, logits = on.sampler(len(row), 1, 20_000), on.put(row)
        sampler.start(0, nextok.Params(seed=1, presence_penalty=9))
        for _ in range(13_000):
            sampler.sample(logits, [0])
        histories.append(sampler.history(0))
    assert histories[0] == histories[1]


@pytest.mark.parametrize("kind", ["chain", "tree", "rejection sampling"])
def test_one_graph_of_verify_serves_changing_requests(cuda, kind):
    rng = np.random.default_rng(1)
    twins = Twins(cuda, rng)

    def inputs():
        slots = twins.random_slots()
        logits = twins.rows[slots][:, None].repeat(4, axis=1)
        drafts = np.array([likely_tokens(rng, row, 3) for row in twins.rows[slots]])
        drafts = np.where(rng.random(drafts.shape) < 0.7, logits[:, 1:].argmax(axis=2), drafts)
        arrays = {"logits": logits, "slots": slots, "drafts": drafts}
        if kind == "tree":
            arrays["parents"] = rng.integers(-1, np.arange(3), (SLOTS, 3))
        if kind == "rejection sampling":
            weights = np.exp(logits[:, 1:] / 2)
            arrays["draft_probs"] = weights / weights.sum(axis=2, keepdims=True)
        return arrays

    buffers = {name: cuda.put(array) for name, array in inputs().items()}
    graph, out = capture(lambda: twins.gpu.verify(**buffers, logprobs=2))
    accepted = 0
    for _ in range(15):
        twins.change_requests()
        arrays = inputs()
        refill(buffers, **arrays)
        graph.replay()
        twins.assert_agree(out, twins.cpu.verify(**arrays, logprobs=2), "accepted")
        accepted += host(out.accepted).sum()
    assert accepted > 0


def test_a_graph_of_calls_without_slots_follows_its_arrays(cuda):
    rng = np.random.default_rng(2)

    def inputs():
        return {
            "logits": np.stack([random_row(rng, VOCAB, "flat") for _ in range(4)]),
            "seed": rng.integers(2**63, size=4),
            "positions": rng.integers(100, size=4),
            "top_k": rng.integers(100, size=4),
        }

    def step(on, logits, **keywords):
        tokens = on.sample(logits, top_p=0.9, **keywords).tokens
        return tokens, on.score(logits, tokens).rank

    buffers = {name: cuda.put(array) for name, array in inputs().items()}
    graph, results = capture(lambda: step(cuda, **buffers))
    for _ in range(5):
        arrays = inputs()
        refill(buffers, **arrays)
        graph.replay()
        assert list(map(listed, results)) == list(map(listed, step(REFERENCE, **arrays)))


@pytest.mark.parametrize("call", ["no seed", "host slots", "history", "start", "fork"])
def test_what_a_graph_cannot_replay_is_refused_and_the_capture_goes_on(cuda, call):
    sampler, logits, slots = cuda.started(4), cuda.put([[0, 0, 99.0, 0]] * 2), cuda.put([0, -1])
    refused = {
        "no seed": lambda: nextok.sample(logits),
        "host slots": lambda: sampler.sample(logits, [0, -1]),
        "history": lambda: sampler.history(0),
        "start": lambda: sampler.start(1, nextok.Params(), prompt=[1, 2]),
        "fork": lambda: sampler.fork(0, 1),
    }[call]

    def step():
        with pytest.raises(ValueError, match="captur"):
            refused()
        return sampler.sample(logits, slots)

    graph, _ = capture(step)
    graph.replay()
    graph.replay()
    assert sampler.history(0).output == [2, 2]


def test_calls_are_ordered_on_the_current_stream_and_copy_host_arguments(cuda):
    sampler, logits = cuda.started(8), cuda.put([[0.0] * 8])
    late_logits = cuda.put([[0, 100, 200, 300, 400, 500, 0, 0.0]])
    prompt, slots, tokens = np.array([5]), np.array([1]), np.array([4])
    params = nextok.Params(temperature=0, repetition_penalty=100)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        logits.copy_(late_logits)
        sampler.start(1, params, prompt=prompt)
        sampler.append(slots, tokens)
        out = sampler.sample(logits, slots)
        prompt[:], slots[:], tokens[:] = 0, 0, 0
        assert sampler.history(1).output == [4, 3]
        assert listed(out.tokens) == [3]


def test_calls_do_not_wait_for_the_device(cuda):
    sampler, logits = cuda.started(8), cuda.put([[0.0] * 8])

    def calls():
        sampler.start(0, nextok.Params(logit_bias={1: 1}, dry_multiplier=1), prompt=[1, 2])
        sampler.fork(0, 1)
        sampler.update(1, output=[3])
        sampler.append([0], [1])
        sampler.rewind([0], 1)
        sampler.sample(logits, [0], logprobs=1)
        sampler.process(logits, [0])
        sampler.stop(1)

    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    calls()
    assert not torch.cuda.current_stream().query(), "the stream was drained"
    torch.cuda.synchronize()


def test_separate_samplers_run_side_by_side_on_separate_streams(cuda):
    rng, slots = np.random.default_rng(3), np.arange(SLOTS)
    pairs = [Twins(cuda, rng) for _ in range(3)]
    lanes = [(t.gpu, cuda.put(t.rows), cuda.put(slots), torch.cuda.Stream()) for t in pairs]
    torch.cuda.synchronize()
    for _ in range(20):
        outs = []
        for sampler, logits, on_device, stream in lanes:
            with torch.cuda.stream(stream):
                outs.append(sampler.sample(logits, on_device, logprobs=1))
    torch.cuda.synchronize()
    for twins, out in zip(pairs, outs, strict=True):
        expected = [twins.cpu.sample(twins.rows, slots, logprobs=1) for _ in range(20)]
        twins.assert_agree(out, expected[-1])


def test_bad_values_in_device_memory_are_flagged_and_change_nothing(cuda):
    sampler = cuda.serving(8, [Request({}, output=[1])] * 2)
    slots, status = cuda.put([0, 1, 7]), cuda.put(np.full(3, -1, np.int32))
    sampler.append(slots, cuda.put([[2, 2**31], [2, 3], [2, 3]]), status=status)
    assert listed(status) == [BAD_INPUT, 0, BAD_SLOT]
    sampler.rewind(slots, cuda.put([-1, 1, 1]), status=status)
    assert listed(status) == [BAD_INPUT, 0, BAD_SLOT]
    assert [sampler.history(slot).output for slot in (0, 1)] == [[1], [1, 2]]

    sampler.start(0, nextok.Params(), prompt=cuda.put([1, 2**31]))
    assert listed(sampler.sample(cuda.repeat(np.zeros(8), 2), [0, 1]).status) == [BAD_INPUT, 0]


def test_arrays_on_the_wrong_device_are_refused(cuda):
    logits, mask = np.zeros((1, 8), np.float32), np.ones((1, 1), np.int32)
    with pytest.raises(ValueError, match="logits"):
        cuda.started(8).sample(logits, [0])
    with pytest.raises(ValueError, match="logits"):
        REFERENCE.started(8).sample(cuda.put(logits), [0])
    with pytest.raises(ValueError, match="mask"):
        cuda.started(8).sample(cuda.put(logits), [0], mask=mask)
