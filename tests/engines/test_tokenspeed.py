"""nextok's back end beside TokenSpeed's real `triton_full`. On a GPU, it runs in a graph."""

import functools
import subprocess
import sys
from types import SimpleNamespace

import tokenspeed_lite  # noqa: F401

# isort: split
import pytest
import torch
from tokenspeed.runtime.engine.generation_output_processor import RequestState
from tokenspeed.runtime.sampling import registry
from tokenspeed.runtime.sampling.backends.triton_full import TritonFullSamplingBackend
from tokenspeed.runtime.sampling.sampling_params import SamplingParams
from tokenspeed.runtime.sampling.tree_verify import TreeVerifyBatch

import bigrams
import nextok.tokenspeed
from bigrams import CHAIN, PENALTIES, PROMPT, TOKENS, TREE, VOCAB_SIZE
from nextok.integrations.tokenspeed._backend import Backend
from tokenspeed_stage import DEVICE, Stage

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

# The prompt opens a thought.
TOKENIZER = SimpleNamespace(get_added_vocab=lambda: {"<think>": PROMPT[1], "</think>": 9})
GREEDY = {
    "plain": {},
    "penalties": PENALTIES,
    "bias": {"logit_bias": {str(bigrams.FIRST): -100, "400": 3}, **PENALTIES},
    "grammar": {"regex": "any of the tokens 1, 2 and 3"},
}
BEYOND_TOKENSPEED = {
    "cuts": {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1, **PENALTIES},
    "min_new_tokens": {"min_new_tokens": 3, "stop_token_ids": [bigrams.FIRST]},
    "no repeats": {"custom_params": {"no_repeat_ngram_size": 1}, "logit_bias": {300: 9, 7: 9}},
    "thinking budget": {"thinking_budget": 4},
}


@pytest.fixture(autouse=True)
def plug_in(monkeypatch):
    monkeypatch.setenv("NEXTOK_TOKENSPEED", "1")
    nextok.tokenspeed.enable()


def new_state(options):
    sampling = SamplingParams(**{"temperature": 0} | options)
    return RequestState(PROMPT, sampling, False, TOKENIZER, computes_prompt_logprobs=False)


class Engine:
    """Calls a back end as TokenSpeed does. Its graph has two rows of padding."""

    def __init__(self, requests, backend=Backend, parents=(-1,)):
        self.states = {name: new_state(options) for name, options in requests.items()}
        self.slots = list(range(1, len(requests) + 1))
        self.logprobs = {name: [] for name in requests}
        self.failed = set()
        self.parents = parents
        self.stage = stage = Stage(backend, len(requests) + 2, len(parents), VOCAB_SIZE, True)
        if parents == TREE:
            nodes = torch.tensor([TREE] * len(stage.candidates), dtype=torch.int32, device=DEVICE)
            stage.tree = TreeVerifyBatch(parents=nodes, depths=None)
        if DEVICE == "cuda" and backend is Backend:
            stage.capture("default")

    def prefill(self, is_last_chunk=True):
        stage, rows = self.stage, len(self.states)
        stage.backend.prepare_step(*self._rows(1), len(self.parents))
        logits = bigrams.logits(self._last_tokens(), DEVICE)
        output = SimpleNamespace(next_token_logits=logits, next_token_logprobs=None)
        tokens, lengths = stage.backend.sample(output, stage.info[:rows])
        if is_last_chunk:
            self._commit(stage.result(tokens, lengths, output.next_token_logprobs))

    def decode(self, plain=None, step=0):
        """Drafts from the tokens of `plain`."""
        nodes = torch.tensor(self._last_tokens())[:, None]
        if plain:
            rest = [plain[name][0][len(state.output_ids) :] for name, state in self.states.items()]
            nodes = bigrams.draft(self._last_tokens(), rest, self.parents, step)
        self.stage.candidates[: len(nodes)] = nodes
        fed = self.stage.candidates[: len(nodes)].cpu()
        self.stage.logits[: fed.numel()] = bigrams.logits(fed, DEVICE)
        result = self.stage.decode(*self._rows(len(self.parents)))
        self._commit(result)
        return nodes, result

    def generate(self, plain=None):
        """Each request's tokens and logprobs, and the number of steps."""
        self.prefill()
        steps = 1
        while min(len(state.output_ids) for state in self.states.values()) < TOKENS:
            self.decode(plain, steps)
            steps += 1
        return self.completions(), steps

    def completions(self):
        states = self.states.items()
        return {n: (state.output_ids[:TOKENS], self.logprobs[n][:TOKENS]) for n, state in states}

    def _last_tokens(self):
        return [(state.output_ids or PROMPT)[-1] for state in self.states.values()]

    def _rows(self, width):
        info, sampling = self.stage.info, [s.sampling_params for s in self.states.values()]
        info.req_pool_indices[: len(self.slots)] = torch.tensor(self.slots)
        info.vocab_mask.fill_(-1)
        for row, params in enumerate(sampling):
            if params.regex:
                info.vocab_mask[row * width : (row + 1) * width] = 0
                info.vocab_mask[row * width : (row + 1) * width, 0] = 0b1110
        return list(self.states), self.slots, sampling

    def _commit(self, result):
        result.sync()
        assert result.output_tokens.min() >= 0
        tokens, logprobs = (
            array.view(len(self.states), -1).tolist()
            for array in (result.output_tokens, result.output_logprobs)
        )
        for row, (name, state) in enumerate(self.states.items()):
            length = int(result.output_lengths[row])
            assert length >= 1
            state.output_ids += tokens[row][:length]
            self.logprobs[name] += logprobs[row][:length]
            if result.output_nan_flags is not None and result.output_nan_flags[row]:
                self.failed.add(name)


@functools.cache
def plain_decoding():
    return Engine(GREEDY | BEYOND_TOKENSPEED).generate()[0]


def assert_same(ours, theirs):
    for name, (tokens, logprobs) in theirs.items():
        assert ours[name][0] == tokens, name
        assert ours[name][1] == pytest.approx(logprobs, abs=1e-4), name


@needs_gpu
def test_each_feature_gives_what_triton_full_does():
    assert_same(plain_decoding(), Engine(GREEDY, TritonFullSamplingBackend).generate()[0])


@needs_gpu
def test_sampled_tokens_have_the_distribution_of_triton_full():
    def draws(backend):
        engine = Engine({str(i): bigrams.CUTS | {"seed": i} for i in range(3000)}, backend)
        engine.prefill()
        return torch.tensor([state.output_ids[0] for state in engine.states.values()])

    bigrams.assert_same_distribution(draws(Backend), draws(TritonFullSamplingBackend))


def test_each_feature_reaches_nextok():
    ours = plain_decoding()
    assert len({tuple(tokens) for tokens, _ in ours.values()}) == len(ours)
    assert set(ours["grammar"][0]) <= {1, 2, 3}
    assert bigrams.FIRST not in ours["min_new_tokens"][0][:3]
    assert ours["thinking budget"][0][:4] == [*ours["plain"][0][:3], 9]
    assert len({*PROMPT, *ours["no repeats"][0]}) == len(PROMPT) + TOKENS


@pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
def test_speculation_gives_the_tokens_and_logprobs_of_plain_decoding(parents):
    plain = plain_decoding()
    completions, steps = Engine(GREEDY | BEYOND_TOKENSPEED, parents=parents).generate(plain)
    assert_same(completions, plain)
    assert TOKENS / len(parents) < steps < TOKENS


def test_a_trees_path_names_the_accepted_nodes():
    engine = Engine(GREEDY, parents=TREE)
    engine.prefill()
    engine.decode(plain_decoding())
    paths = engine.stage.backend.accepted_path(len(GREEDY) + 2, len(TREE))[:3].tolist()
    assert paths == [[0, -1, -1, -1, -1], [0, 2, -1, -1, -1], [0, 2, 4, -1, -1]]


def test_dummy_drafts_leave_one_token_in_the_slot():
    engine = Engine({"repeats": {"logit_bias": {7: 100}}}, parents=CHAIN)
    engine.prefill()
    engine.decode()
    assert engine.stage.candidates[0].tolist() == [7] * len(CHAIN)
    assert engine.states["repeats"].output_ids == [7, 7]
    assert list(engine.stage.backend.requests.sampler.history(1).output) == [7, 7]


def test_chunks_and_retractions_leave_no_trace():
    engine = Engine(GREEDY | BEYOND_TOKENSPEED)
    engine.prefill(is_last_chunk=False)
    engine.prefill()
    engine.decode()
    engine.slots[1:] = engine.slots[:0:-1]  # all come back from a retraction, most to other slots
    assert_same(engine.generate()[0], plain_decoding())


@pytest.mark.parametrize("parents", [[-1], CHAIN], ids=["plain", "chain"])
def test_a_request_that_fails_fails_alone(parents, caplog):
    bad = {
        "repetition_penalty": {"repetition_penalty": 0},
        "no token can": {"custom_params": {"allowed_tokens": [5], "bad_words": [[5, 5]]}},
    }
    engine, plain = Engine(bad | GREEDY, parents=parents), plain_decoding()
    drafts = plain | dict.fromkeys(bad, plain["plain"]) if parents == CHAIN else None
    assert_same(engine.generate(drafts)[0], {name: plain[name] for name in GREEDY})
    assert engine.failed == set(bad) and all(message in caplog.text for message in bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty is"),
        ({"seed": 2**64}, "seed"),
        ({"custom_params": {"typical_p": "high"}}, "typical_p"),
        ({"custom_params": {"top_k": 3}}, "use the request's own field"),
        ({"custom_params": {"thinking_budget": 3}}, "which tokens open and close a thought"),
        ({"custom_params": {"nextok_options": "[" * 100_000}}, "recursion"),
    ],
)
def test_the_front_end_refuses_what_nextok_would(options, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**options).verify(VOCAB_SIZE)


def test_a_thinking_budget_is_ignored_for_a_model_without_markers(caplog):
    engine = Engine({"plain": {"thinking_budget": 0}})
    engine.states["plain"].tokenizer = None
    assert_same(plain_decoding(), engine.generate()[0])
    assert "A thinking budget is ignored" in caplog.text


def test_nextok_is_the_back_end_whatever_the_command_line_names():
    name = registry._resolve_backend_name(SimpleNamespace(sampling_backend="flashinfer"))
    assert registry._BACKEND_REGISTRY[name] is Backend
    config = Stage(Backend, 1, 1, VOCAB_SIZE).backend.config
    config.enable_speculative_sampling = True
    with pytest.raises(ValueError, match="because of --enable-speculative-sampling"):
        Backend(config)


def test_another_release_ends_the_process(tmp_path):
    (tmp_path / "tokenspeed-0.2.0.dist-info").mkdir()
    (tmp_path / "tokenspeed-0.2.0.dist-info/METADATA").write_text("Name: t\nVersion: 0.2.0\n")
    command = [sys.executable, "-c", "import nextok.integrations.tokenspeed as t; t.load()"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode and "works with tokenspeed 0.1, and 0.2.0 is installed" in run.stderr


@needs_gpu
def test_a_history_outgrows_its_slot_between_replays_and_no_step_waits():
    engine = Engine({"long": {"temperature": 1, "seed": 1, **PENALTIES}})
    engine.prefill()
    rows, stage = engine._rows(1), engine.stage
    for _ in range(100):
        stage.decode(*rows)
    torch.cuda._sleep(400_000_000)  # a fifth of a second
    queued = torch.cuda.Event()
    queued.record()
    for _ in range(40):  # one of these makes room
        stage.decode(*rows)
    assert not queued.query()
    for _ in range(9000):
        stage.decode(*rows)
    assert len(stage.backend.requests.sampler.history(1).output) == 9141
