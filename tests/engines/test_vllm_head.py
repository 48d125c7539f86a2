"""NEXTOK_VLLM_HEAD=1, on the machine's usual model runner. One engine runs every scenario."""

import logging.handlers

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.sampling_params import StructuredOutputsParams

import offline
import scenarios
from scenarios import PENALTIES, SEEDED, generate

GREEDY = {"temperature": 0}
BOUNDED = {
    "greedy": GREEDY,
    "temperature": {"seed": 1},
    "top-k": {"seed": 2, "top_k": 5, "top_p": 0.9, "logit_bias": {400: 9}, **PENALTIES},
    "logprobs": {"seed": 3, "min_p": 0.05, "logprobs": 3},
    "grammar": {"seed": 4, "structured_outputs": StructuredOutputsParams(regex="[0-2]{40}")},
    "DRY": GREEDY | {"extra_args": {"dry_multiplier": 1}},
    "chunked prefill": GREEDY | {"prompt": scenarios.LONG_PROMPT},
}
DENSE = {
    "a wide top-k": {"seed": 1, "top_k": 300},
    "logprobs of a wide set": {"seed": 1, "top_p": 0.9, "logprobs": 1},
    "greedy logprobs": GREEDY | {"logprobs": 1},
    "another sampler": {"seed": 1, "extra_args": {"top_n_sigma": 1}},
    "vLLM's sampler": GREEDY | {"logprobs": 300},
}


class Probe:
    """Runs batches, and tells how their logits were made."""

    def __init__(self, llm):
        self.llm, self.heads = llm, offline.worker_of(llm).nextok_heads
        self.model = offline.runner_of(llm).model
        self.matmuls = 0
        multiply = self.model.logits_processor._apply_head

        def counted(*args):
            self.matmuls += 1
            return multiply(*args)

        # The GPU's worker makes this call as it warms up, and the CPU's does not.
        offline.runner_of(llm)._dummy_sampler_run(hidden_states=self.model.lm_head.weight[:2].data)
        self.model.logits_processor._apply_head = counted

    def run(self, requests, tokens=scenarios.TOKENS):
        """The completions, which must be those of the dense head, and how many matmuls ran."""
        self.matmuls = 0
        ours, matmuls = generate(self.llm, requests, tokens), self.matmuls
        most_rows, self.heads.most_rows = self.heads.most_rows, 0
        dense = generate(self.llm, requests, tokens)
        self.heads.most_rows = most_rows
        scenarios.assert_same(ours, dense)
        return ours, matmuls

    def first_token(self):
        return self.run({"": GREEDY}, 1)[0][""].tokens[0]

    def usage(self):
        return self.heads.tap.head.usage()


def bounds_give_the_dense_heads_tokens(probe):
    before = probe.usage().bounded_rows
    assert probe.run(BOUNDED)[1] == 0
    assert probe.usage().bounded_rows - before > len(BOUNDED) * scenarios.TOKENS / 2


def the_matmul_runs_where_it_is_faster(probe):
    for name, request in DENSE.items():
        assert probe.run({name: request, "beside it": GREEDY}, 1)[1] == 1, name
    short = GREEDY | {"prompt": {"prompt_token_ids": [300]}}
    for rows, matmuls in [(probe.heads.most_rows, 0), (probe.heads.most_rows + 1, 1)]:
        assert probe.run(dict.fromkeys(range(rows), short), 1)[1] == matmuls


def top_p_alone_keeps_the_head_on_a_gpu_only_by_itself(probe):
    nucleus = {"top-p": SEEDED["seed 0"]}
    assert probe.run(nucleus)[1] == 0
    assert probe.run(nucleus | {"beside it": GREEDY}, 1)[1] == offline.ON_GPU


def new_weights_give_new_tokens(probe):
    """One row changes, which neither PyTorch nor the head would notice."""
    old, weight = probe.first_token(), probe.model.lm_head.weight

    def with_winner(token):
        changed = weight.detach()[: offline.VOCAB_SIZE].clone()
        changed[token] = 2 * weight[old]
        return changed

    unwatched = 4  # the head's checksums leave this row out
    probe.model.load_weights([("lm_head.weight", with_winner(unwatched))])
    assert probe.first_token() == unwatched and not probe.usage().stale
    probe.llm.collective_rpc("reload_weights")
    assert probe.first_token() == old and not probe.usage().stale
    changed = with_winner(unwatched)
    probe.llm.apply_model(lambda _: weight.data[: len(changed)].copy_(changed))
    assert probe.first_token() == unwatched and not probe.usage().stale


def a_head_that_turns_stale_is_made_anew(probe):
    old = probe.first_token()
    probe.model.lm_head.weight.data.neg_()
    assert generate(probe.llm, {"": GREEDY}, 1)[""].tokens != [old]
    probe.run({"": GREEDY})
    usage = probe.usage()
    assert not usage.stale and usage.bounded_rows > 0, usage


def a_weight_that_is_replaced_is_dense(probe):
    layer, old = probe.model.lm_head, probe.first_token()
    weight, layer.weight = layer.weight, torch.nn.Parameter(-layer.weight, requires_grad=False)
    layer.cpu_linear = None  # vLLM's own packed copy
    completions, matmuls = probe.run({"": GREEDY}, 1)
    layer.weight, layer.cpu_linear = weight, None
    assert completions[""].tokens != [old] and matmuls == 1


def tap_of(probe, *, layer=None, bias=None, after=lambda x: x, kind=LogitsProcessor, **form):
    """A prepared tap on a model that has only a head, and that model's function."""
    from nextok.integrations.vllm._tap import Tap

    with set_current_vllm_config(probe.llm.llm_engine.vllm_config):
        model = torch.nn.ModuleList([kind(offline.VOCAB_SIZE, **form)])
    layer = layer or probe.model.lm_head

    def compute_logits(hidden):
        return after(model[0](layer, hidden, bias))

    tap = Tap(model, "the model", {})
    tap.prepare(compute_logits, layer.weight[:1].detach())
    return tap, compute_logits


def bias_scale_and_softcap_are_read(probe):
    weight = probe.model.lm_head.weight.detach()
    for form in [
        {"bias": weight[:, 0].clone(), "scale": 0.25},
        {"soft_cap": 3.0, "scale": 2.0},
        {"after": lambda logits: 5 * torch.tanh(logits * 0.4)},
    ]:
        tap, compute_logits = tap_of(probe, **form)
        logits = tap.head.logits(weight[:4])[:, : offline.VOCAB_SIZE]
        torch.testing.assert_close(logits, compute_logits(weight[:4]), atol=1e-4, rtol=1e-4)


def a_head_that_does_not_fit_is_left_with_a_reason(probe):
    layer = probe.model.lm_head
    quantised = torch.nn.Module()
    vars(quantised).update(vars(layer), quant_method=type("Fp8", (type(layer.quant_method),), {})())
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("vllm.nextok").addHandler(log)
    for reason, form in {
        "quantised by Fp8": {"layer": quantised},
        "adapted by LoRA": {"kind": type("LoRA", (LogitsProcessor,), {})},
        "applies clamp": {"after": lambda logits: logits.clamp(0)},
        "applies data_ptr": {"after": lambda logits: logits.data_ptr() and logits},
    }.items():
        assert tap_of(probe, **form)[0].head is None
        assert reason in log.buffer[-1].getMessage()


CHECKS = [
    bounds_give_the_dense_heads_tokens,
    the_matmul_runs_where_it_is_faster,
    top_p_alone_keeps_the_head_on_a_gpu_only_by_itself,
    bias_scale_and_softcap_are_read,
    a_head_that_does_not_fit_is_left_with_a_reason,
    new_weights_give_new_tokens,
    a_head_that_turns_stale_is_made_anew,
    a_weight_that_is_replaced_is_dense,
]


def run_checks(llm):
    return offline.outcomes(CHECKS, Probe(llm))


@pytest.fixture(scope="module")
def outcomes(models):
    options = {"logprobs_mode": "processed_logprobs", "max_logprobs": -1, "max_num_seqs": 64}
    return offline.start(run_checks, models.target, environment=offline.WITH_HEAD, **options)


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_head(outcomes, check):
    if failure := outcomes.result()[check]:
        pytest.fail(failure, pytrace=False)
