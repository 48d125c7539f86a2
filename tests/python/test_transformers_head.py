"""head=True in nextok.transformers.generate."""

import copy
import gc
import weakref

import pytest

import nextok
import test_transformers
from test_transformers import FUSED, PAD, PROMPTS, generate, names, torch, transformers
from test_transformers_searches import LONG, assistant_for

pytestmark = pytest.mark.filterwarnings("error:head=True")

SIZES = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"initializer_range": 0.2, "pad_token_id": PAD, "eos_token_id": None, "bos_token_id": 1}
BART = {"decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.2}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "forced_eos_token_id": None}
SAMPLING = {"do_sample": True, "top_k": 9, "repetition_penalty": 1.2, "extra_params": {"seed": 1}}
WITH_LOGPROBS = {"logprobs": True, "return_dict_in_generate": True}


def build(kind, device, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    network = getattr(transformers, auto).from_config(config)
    for bias in (network.lm_head.bias, getattr(network, "final_logits_bias", None)):
        if bias is not None:
            bias.data.normal_()
    return network.eval().to(device)


@pytest.fixture(params=["cpu", "cuda"])
def model(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return build("llama", request.param)


@pytest.fixture
def heads(monkeypatch):
    """Every Head that is made."""
    made, make = [], nextok.Head.__init__

    def recording(head, *arguments, **keywords):
        make(head, *arguments, **keywords)
        made.append(head)

    monkeypatch.setattr(nextok.Head, "__init__", recording)
    return made


@pytest.fixture
def dense_passes(monkeypatch):
    """Every linear layer that is run."""
    layers, run = [], torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda s, x: layers.append(s) or run(s, x))
    return layers


def assert_head_changes_nothing(network, **options):
    options = {**options, **WITH_LOGPROBS, **FUSED}
    actual, expected = (generate(network, head=head, **options) for head in (True, False))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logprobs, expected.logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("phi", {}),  # a bias
        ("bart", BART),  # a bias that is not the layer's
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),  # which divides
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_models_bias_scale_and_softcap_are_read(model, heads, kind, fields):
    assert_head_changes_nothing(build(kind, model.device, **fields), **SAMPLING)
    assert [head.usage().bounded_rows for head in heads] == [2 * 12]


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 0, "top_p": 0.8}], ids=names)
def test_only_the_first_pass_runs_the_dense_head(model, dense_passes, options):
    runs = []
    for head in (False, True):
        torch.manual_seed(0)
        dense_passes.clear()
        runs.append(generate(model, PROMPTS[:1], head=head, **options, **FUSED).tolist())
        assert dense_passes.count(model.lm_head) == (1 if head else 12)
    assert runs[0] == runs[1]


@pytest.mark.parametrize("sampling", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("threshold", [0, 0.3])
def test_the_assistant_has_a_head_too(model, heads, dense_passes, sampling, threshold):
    assistant = assistant_for(model)["assistant_model"]
    assistant.generation_config.assistant_confidence_threshold = threshold
    options = {"prompts": LONG, "assistant_model": assistant, **sampling, **FUSED}
    actual = generate(model, head=True, **options)
    assert [dense_passes.count(each.lm_head) for each in (model, assistant)] == [1, 1]
    assert [head.usage().bounded_rows > 6 for head in heads] == [True, True]
    assert actual.equal(generate(model, **options))


def test_an_assistant_with_a_head_stops_only_when_it_is_unsure(model):
    def rounds(threshold):
        options, streamer = assistant_for(model, exact=True), test_transformers.Streamer()
        options["assistant_model"].generation_config.assistant_confidence_threshold = threshold
        generate(model, LONG, max_new_tokens=5, streamer=streamer, head=True, **options, **FUSED)
        return [event.numel() for event in streamer.events[1:-1]]

    assert (rounds(0.02), rounds(0.999)) == ([5], [2, 2, 1])


def test_many_rows_take_the_dense_matmul(model, heads, dense_passes):
    generate(model, PROMPTS * 100, head=True, **FUSED)
    assert (heads, dense_passes.count(model.lm_head)) == ([], 12)


@pytest.mark.parametrize("rows", [1, 2])
def test_so_do_two_rows_of_top_p_alone_on_a_gpu(model, heads, rows):
    generate(model, PROMPTS[:rows], head=True, do_sample=True, top_k=0, top_p=0.8, **FUSED)
    assert bool(heads) == (rows == 1 or model.device.type == "cpu")


@pytest.mark.parametrize(("drafts", "passes"), [(4, 1), (40, 2)])
def test_so_does_a_round_with_many_drafts(model, dense_passes, drafts, passes):
    """The second round is as long as the first, and the last is short."""
    options = {"prompts": LONG, "max_new_tokens": 2 * drafts + 4, **SAMPLING, **FUSED}
    assistant = assistant_for(model, exact=True)["assistant_model"]
    assistant.generation_config.num_assistant_tokens = drafts
    actual = generate(model, head=True, assistant_model=assistant, **options)
    assert dense_passes.count(model.lm_head) == passes
    assert actual.equal(generate(model, **options))


def test_a_prompt_in_chunks(model):
    assert_head_changes_nothing(model, prefill_chunk_size=4, max_new_tokens=3, **SAMPLING)


def test_a_request_that_needs_whole_rows_goes_back_to_the_dense_matmul(model, dense_passes):
    options = {"logprobs": "raw", "return_dict_in_generate": True, **FUSED}
    with pytest.warns(UserWarning, match="its bounds cannot serve this request"):
        actual = generate(model, head=True, **options)
    assert dense_passes.count(model.lm_head) == 1 + 3
    torch.testing.assert_close(
        actual.logprobs, generate(model, **options).logprobs, atol=2e-4, rtol=0
    )


def test_a_compiled_model(model, heads):
    network = build("gemma2", model.device)
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 4}
    options |= {**SAMPLING, **FUSED}
    expected = generate(network, **options)
    assert generate(network, head=True, **options).equal(expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert generate(network, head=True, **options).equal(expected)
    assert [head.usage().bounded_rows for head in heads] == [2 * 2 * 4]


def test_the_head_is_kept_until_the_weights_change(model, heads):
    network = build("cohere", model.device, logit_scale=0.5)
    changes = [
        lambda: None,
        lambda: network.lm_head.weight.data[1234].mul_(9),  # which PyTorch does not show
        lambda: setattr(network, "logit_scale", 0.2),
        lambda: setattr(network.lm_head.weight, "data", network.lm_head.weight.data.clone()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_head_changes_nothing(network, **SAMPLING, max_new_tokens=3)
        assert len(heads) == count
    with torch.autocast(model.device.type):
        generate(network, head=True, max_new_tokens=1, **FUSED)
    assert len(heads) == len(changes)


def test_the_model_is_left_as_it_was_and_the_head_goes_with_it(model, heads):
    network = copy.deepcopy(model)
    ids = torch.tensor(PROMPTS[:1], device=model.device)
    expected = model(ids).logits

    def use_the_model(input_ids, scores):  # as another thread may
        assert network(ids).logits.equal(expected)
        return False

    generate(network, head=True, stopping_criteria=[use_the_model], max_new_tokens=3, **FUSED)
    head, network = weakref.ref(heads.pop()), None
    gc.collect()
    assert head() is None


class Adapted(torch.nn.Linear):
    pass


class Quantised(torch.nn.Parameter):
    pass


def ban_a_token(module, arguments, output):
    output.logits[..., 7] = -99


def editing(edit):
    def hook(module, arguments, output):
        output.logits = edit(output.logits)

    return lambda network: network.register_forward_hook(hook)


OBSTACLES = {
    "Adapted, and not a plain": lambda n: setattr(n.lm_head, "__class__", Adapted),
    "weight is a .*Quantised": lambda n: setattr(n.lm_head.weight, "__class__", Quantised),
    "it has hooks": lambda n: n.lm_head.register_forward_hook(lambda m, a, logits: -logits),
    "Linear.forward is wrapped": lambda n: setattr(n.lm_head, "forward", n.lm_head.forward),
    "CausalLM.forward is wrapped": lambda n: setattr(n, "forward", n.forward),
    "nextok.Head refuses it: .*": lambda n: n.double(),
    "applies setitem": lambda n: n.register_forward_hook(ban_a_token),
    "applies getitem": editing(lambda logits: logits[..., :50]),
    "applies mul": editing(lambda logits: logits * -1),
    "applies add": editing(lambda logits: logits + torch.rand(2000, device=logits.device)),
    "applies an indirect mul": editing(lambda logits: (logits * 2, logits * 3)[1]),
    "did not show": editing(lambda logits: torch.cat([logits], -1)),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_head_that_cannot_be_served_is_left_alone(model, reason):
    network = copy.deepcopy(model)
    OBSTACLES[reason](network)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=f"head of LlamaForCausalLM dense, because .*{reason}"):
        actual = generate(network, head=True, max_new_tokens=4, **FUSED)
    torch.manual_seed(0)
    assert actual.equal(generate(network, max_new_tokens=4))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"logits_processor": [lambda ids, scores: -scores]}, "processor <lambda> needs"),
        ({"forced_eos_token_id": 3}, "processor ForcedEOSTokenLogitsProcessor needs"),
        ({"output_scores": True}, "output_scores and"),
        ({"output_logits": True}, "output_logits need"),
        ({"num_beams": 2}, "beam search needs"),
    ],
    ids=lambda value: names(value) if isinstance(value, dict) else "",
)
def test_what_needs_every_logit_gets_them(model, options, reason):
    options = {**options, "return_dict_in_generate": True}
    with pytest.warns(UserWarning, match=reason):
        actual = generate(model, head=True, **options, **FUSED)
    test_transformers.assert_same_output(actual, generate(model, **options))


def test_head_is_true_or_false(model):
    with pytest.raises(TypeError, match="head is 'auto'; it must be True or False"):
        generate(model, head="auto", **FUSED)
