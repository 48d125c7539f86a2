"""vLLM's GPU model runner, on a GPU or under Triton's interpreter: speculation, above all."""

import statistics
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

import offline
import scenarios
from scenarios import PENALTIES, generate

needs_gpu = pytest.mark.skipif(not offline.ON_GPU, reason="needs a GPU")

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
SAMPLED = {
    "cold": {"seed": 1, "temperature": 0.3},
    "cuts": {"seed": 2, "temperature": 0.5, "top_k": 3, "repetition_penalty": 0.8},
    "DRY": {"seed": 3, "temperature": 0.3, "extra_args": {"dry_multiplier": 1}},
}


def drafting(model, method="probabilistic"):
    options = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    return options | {"draft_sample_method": method}


def acceptance(llm):
    names = ("spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens")
    return tuple(scenarios.counter(llm, name) for name in names)


def features_and_processor(llm):
    """The features, then a batch in which a custom processor wants one request."""
    results = scenarios.features(llm)
    ban = {"temperature": 0, "logprobs": 2, "extra_args": {"ban": results["plain"].tokens[0]}}
    mixed = {"processor": ban | PENALTIES, "beside it": {"temperature": 0, "logprobs": 4}}
    results |= generate(llm, mixed | {"beside it": mixed["beside it"] | PENALTIES})
    return results, acceptance(llm)


@pytest.mark.parametrize(
    ("speculation", "mode"),
    [
        (None, "raw_logprobs"),
        ("ngram", "raw_logprobs"),
        ("probabilistic", "processed_logprobs"),
        pytest.param("greedy", "processed_logits", marks=needs_gpu),
    ],
)
def test_each_feature_gives_what_vllms_sampler_does(models, speculation, mode):
    config = speculation and (
        NGRAM if speculation == "ngram" else drafting(models.drafter, speculation)
    )
    (ours, (accepted, drafted)), (theirs, _) = offline.both(
        features_and_processor,
        models.target,
        speculative_config=config,
        logprobs_mode=mode,
        logits_processors=[scenarios.BanToken],
        reasoning_config=scenarios.REASONING,
        disable_log_stats=False,
    )
    scenarios.assert_same_features(ours, theirs)
    assert speculation is None or 0 < accepted < drafted


def sampled(llm):
    tables = offline.runner_of(llm).sampler.penalties_state
    assert tables.output_bin_counts is None and tables.prompt_bin_mask.numel() == 0
    return generate(llm, SAMPLED, 2 * scenarios.TOKENS), acceptance(llm)


def test_drafts_without_probabilities_leave_a_seeds_tokens_as_they_are(models):
    options = {"disable_log_stats": False, "reasoning_config": scenarios.REASONING}
    plain, speculative = (
        offline.start(sampled, models.target, speculative_config=config, **options)
        for config in (None, NGRAM)
    )
    completions, (accepted, drafted) = speculative.result()
    assert completions == plain.result()[0]
    assert 0 < accepted < drafted


def test_a_request_that_fails_among_drafts_fails_alone(models):
    options = {"speculative_config": drafting(models.drafter, "greedy"), "max_logprobs": -1}
    offline.start(scenarios.failures, models.target, **options).result()


def bounded_rows(llm):
    """Of the model's head and of the drafter's, in either order."""
    return [head.usage().bounded_rows for head in offline.worker_of(llm).nextok_heads.made.values()]


def with_heads(llm):
    """In the end the drafter's head is the model's, and so its drafts are right."""
    greedy = {prompt: {"temperature": 0, "prompt": prompt} for prompt in ("a", "bc", "def")}
    grammar = {"seed": 1, "structured_outputs": StructuredOutputsParams(regex="[0-2]{40}")}
    completions = generate(llm, {"greedy": greedy["a"], "grammar": grammar})
    completions |= generate(llm, {name: SAMPLED[name] for name in ("cold", "cuts")})
    worker = offline.worker_of(llm)
    if not worker.get_draft_model():
        return completions
    before = acceptance(llm)
    assert 0 < before[0] < before[1]
    assert [rows > scenarios.TOKENS for rows in bounded_rows(llm)] == [True, True]
    weight = worker.get_model().lm_head.weight[: offline.VOCAB_SIZE]
    worker.get_draft_model().load_weights([("lm_head.weight", weight)])
    generate(llm, greedy)
    accepted, drafted = np.subtract(acceptance(llm), before)
    assert accepted == drafted > 0 and all(bounded_rows(llm))
    assert not any(head.usage().stale for head in worker.nextok_heads.made.values())
    return completions


def test_heads_serve_the_model_and_its_drafter(models):
    options = {"speculative_config": drafting(models.drafter, "greedy"), "disable_log_stats": False}
    if offline.ON_GPU:  # the drafter's head then runs in graphs, with padding rows
        graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "custom_ops": ["none"]}
        graphs["cudagraph_capture_sizes"] = [4, 12]
        options |= {"enforce_eager": False, "compilation_config": graphs}
    ours = offline.start(with_heads, models.target, environment=offline.WITH_HEAD, **options)
    plain = offline.start(with_heads, models.target)
    assert ours.result() == plain.result()


def kept_sets_of_drafts(llm):
    """Under rejection sampling a seed's tokens depend on the batch, so two cannot be compared."""
    scenarios.kept_sets(llm, beside_stock=offline.runner_of(llm).speculator.draft_logits is None)
    return acceptance(llm)


# The interpreter cannot run vLLM's top-k, which a request beside nextok's needs.
@pytest.mark.parametrize("method", ["probabilistic", pytest.param("greedy", marks=needs_gpu)])
def test_sampling_masks_follow_the_accepted_drafts(models, method):
    options = {"speculative_config": drafting(models.drafter, method), "disable_log_stats": False}
    future = offline.start(kept_sets_of_drafts, models.target, **options, **scenarios.WITH_MASKS)
    accepted, drafted = future.result()
    assert 0 < accepted < drafted


def two_temperatures(llm):
    generate(llm, {"shifts the slots": {}}, 1)
    sampler = offline.worker_of(llm).nextok_sampler
    with mock.patch.object(sampler, "verify", wraps=sampler.verify) as verify:
        generate(llm, {str(t): {"temperature": t, "seed": 1} for t in (0.6, 1.9, 1.2)}, 10)
    assert verify.call_args.kwargs["block"]
    return acceptance(llm)


def test_a_drafter_that_is_the_target_is_always_right(models):
    """It is so only if each draft meets its own row of logits, at its own temperature."""
    config = drafting(models.target) | {"rejection_sample_method": "block"}
    options = {"speculative_config": config, "disable_log_stats": False}
    accepted, drafted = offline.start(two_temperatures, models.target, **options).result()
    assert accepted == drafted >= 18


def second_tokens(llm):
    """What follows the commonest first token: each is a draft, or the replacement of one."""
    options = {"temperature": 0.8, "top_k": 5, "logprobs": 5, "max_tokens": 4}
    results = generate(llm, {seed: options | {"seed": seed} for seed in range(4000)}).values()
    first = statistics.mode(result.tokens[0] for result in results)
    usual = [result for result in results if result.tokens[0] == first]
    return usual[0].logprobs[1], [result.tokens[1] for result in usual], acceptance(llm)


@needs_gpu
@pytest.mark.parametrize("method", ["standard", "block"])
def test_rejection_sampling_keeps_the_targets_distribution(models, method):
    (logprobs, tokens, (accepted, drafted)), (_, _, theirs) = offline.both(
        second_tokens,
        models.target,
        speculative_config=drafting(models.drafter) | {"rejection_sample_method": method},
        logprobs_mode="processed_logprobs",
        disable_log_stats=False,
        max_num_seqs=256,
        max_num_batched_tokens=2048,
    )
    expected = len(tokens) * np.exp([value for value, _ in logprobs.values()])
    observed = np.array([tokens.count(token) for token in logprobs])
    assert observed.sum() == len(tokens) > 500
    assert accepted / drafted == pytest.approx(theirs[0] / theirs[1], abs=0.03)  # 4 deviations
    assert ((observed - expected) ** 2 / expected).sum() < 23.5  # chi-squared, 4 degrees, p = 1e-4


def preempted(llm):
    requests = {seed: {"seed": seed, "temperature": 0.8, **PENALTIES} for seed in range(8)}
    together = generate(llm, requests, 100)
    alone = [generate(llm, {seed: requests[seed]}, 100)[seed] for seed in (6, 7)]
    is_async = llm.llm_engine.vllm_config.scheduler_config.async_scheduling
    return [together[6], together[7]], alone, scenarios.counter(llm, "num_preemptions"), is_async


@needs_gpu
@pytest.mark.parametrize("config", [None, NGRAM], ids=["plain", "ngram"])
def test_seeds_keep_their_tokens_across_preemption_with_async_scheduling(models, config):
    options = {"num_gpu_blocks_override": 24, "disable_log_stats": False, "async_scheduling": True}
    options["block_size"] = 16  # each request then needs 7 blocks
    future = offline.start(preempted, models.target, speculative_config=config, **options)
    together, alone, preemptions, is_async = future.result()
    assert together == alone and preemptions > 0 and is_async


def sleeping(llm):
    """The deeper sleep discards the weights."""
    before = generate(llm, SAMPLED)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.collective_rpc("reload_weights")
        assert generate(llm, SAMPLED) == before
        assert all(bounded_rows(llm))


@needs_gpu
def test_sleep_and_wake(models):
    options = {"enable_sleep_mode": True, "environment": offline.WITH_HEAD}
    offline.start(sleeping, models.target, **options).result()


def waits(llm):
    """Where the runner's methods went on only after work that was queued before them."""
    runner, found = offline.runner_of(llm), set()

    def watch(name):
        method = getattr(runner, name)

        def watched(*args):
            torch.cuda._sleep(1_000_000_000)  # half a second
            queued = torch.cuda.Event()
            queued.record()

            def look(frame, event, _):
                if event.endswith("return") and queued.query():
                    found.add(f"{frame.f_code.co_filename}:{frame.f_lineno}")
                    sys.setprofile(None)

            sys.setprofile(look)
            try:
                return method(*args)
            finally:
                sys.setprofile(None)

        setattr(runner, name, watched)

    # cuBLAS waits as it loads the kernel for a new number of rows, with any sampler.
    weight = runner.model.lm_head.weight
    for rows in range(1, 3 * runner.max_num_reqs + 1):
        runner.model.compute_logits(weight.new_zeros(rows, weight.shape[1]))
    digits = {"structured_outputs": StructuredOutputsParams(regex="[0-2]{40}")}
    requests = SAMPLED | {"grammar": digits, "logprobs": {"logprobs": 3, **PENALTIES}}
    generate(llm, requests | {"long": {"prompt": scenarios.LONG_PROMPT}}, 6)  # compiles kernels
    watch("add_requests")
    watch("sample")
    # These take slots that have held nothing yet, which must therefore grow.
    fresh = {n: {"prompt": scenarios.LONG_PROMPT, **SAMPLED["DRY"]} for n in range(3)}
    generate(llm, requests | fresh, 4)
    generate(llm, {"through the head": {"top_k": 5, **digits}}, 3)
    return found


@needs_gpu
@pytest.mark.parametrize("speculates", [False, True])
def test_no_step_waits_for_the_device(models, speculates):
    config = drafting(models.drafter) if speculates else None
    options = {"speculative_config": config, "environment": offline.WITH_HEAD}
    assert offline.start(waits, models.target, **options).result() == set()
