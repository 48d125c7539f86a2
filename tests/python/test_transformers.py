"""nextok.transformers against transformers' own `generate`, on tiny models and distilgpt2."""

import math

import numpy as np
import pytest

import nextok
import test_docs
from harness import assert_distributed
from test_real_model import PROMPT, model_folder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCAB, PAD = 61, 0
PROMPTS = [[5, 9, 5, 9, 7, 5], [PAD, PAD, PAD, 11, 12, 11]]
FUSED = {"custom_generate": nextok.transformers.generate}
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def model(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.4,
        pad_token_id=PAD,
        eos_token_id=None,
    )
    network = transformers.LlamaForCausalLM(config).eval()
    network.lm_head.weight.data[PAD] *= 3  # so that it matters whether padding is penalised
    return network.to(request.param)


def generate(model, prompts=PROMPTS, **options):
    ids = torch.tensor(prompts, device=model.device)
    options = {"max_new_tokens": 12, "attention_mask": (ids != PAD).long(), **options}
    return model.generate(ids, **options)


def assert_same_output(actual, expected):
    assert type(actual) is type(expected)
    assert actual.keys() == expected.keys()
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits)
    torch.testing.assert_close(actual.scores, expected.scores)


def favour_sevens(input_ids, scores):
    """Does not commute with a repetition penalty."""
    return scores + 1.5 * (torch.arange(VOCAB, device=scores.device) % 7 == 0)


NEVER = [VOCAB - 1]  # as an end, it keeps rows from finishing, after which scores mean nothing
EDITS = [
    {},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6, "no_repeat_ngram_size": 2},
    {"bad_words_ids": [[3], [5, 9], [12, 11, 4], NEVER], "repetition_penalty": 1.2},
    {"sequence_bias": [[[9], 2.0], [[4], 3.0]], "suppress_tokens": [4, 8, 999]},
    {"sequence_bias": [[[5, 9], 2.5], [[3], 1.0]], "repetition_penalty": 1.3},
    {"min_new_tokens": 3, "eos_token_id": NEVER, "renormalize_logits": True},
    {"min_length": 9, "eos_token_id": NEVER, "forced_eos_token_id": NEVER},
    {"begin_suppress_tokens": list(range(1, 40)), "repetition_penalty": 1.3},
    {"logits_processor": [favour_sevens], "repetition_penalty": 2.0},
    {"prefix_allowed_tokens_fn": lambda row, ids: [20 + row, 30, 31], "use_cache": False},
]
CUTS = [
    {},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3},
    {"top_k": 0, "typical_p": 0.6, "temperature": 1.5},
    {"top_h": 0.7, "epsilon_cutoff": 0.03},
    {"eta_cutoff": 0.05, "logits_processor": [favour_sevens], "repetition_penalty": 1.5},
    {"top_k": 0, "logits_processor": [transformers.TopPLogitsWarper(0.1, min_tokens_to_keep=4)]},
    {"top_p": 0.7, "logits_processor": [transformers.MinPLogitsWarper(0.2)]},
]


def names(options):
    return "+".join(options) or "plain"


@pytest.mark.parametrize("options", EDITS, ids=names)
def test_greedy_output_is_that_of_transformers(model, options):
    expected = generate(model, **options, **WITH_SCORES)
    assert_same_output(generate(model, **options, **WITH_SCORES, **FUSED), expected)
    assert generate(model, **options, **FUSED).tolist() == expected.sequences.tolist()


def replaying(sequences):
    """A custom_generate that leads transformers' own processors along these tokens."""

    def replay(model, input_ids, logits_processor, **options):
        seen = []

        def record_and_force(ids, logits):
            seen.append(logits_processor(ids, logits))
            forced = sequences[:, ids.shape[1], None]
            return torch.full_like(logits, -math.inf).scatter(1, forced, 0)

        model._sample(input_ids, record_and_force, **options)
        return tuple(seen)

    return replay


@pytest.mark.parametrize("options", CUTS, ids=names)
def test_sampling_has_the_scores_of_transformers(model, options):
    options = {**options, "do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(1)
    actual = generate(model, **options, **WITH_SCORES, **FUSED)
    expected = generate(model, **options, custom_generate=replaying(actual.sequences))
    torch.testing.assert_close(actual.scores, expected)
    assert model.compute_transition_scores(actual.sequences, actual.scores).isfinite().all()


def test_known_processors_do_not_run(model, monkeypatch):
    for kind in ("RepetitionPenalty", "SequenceBias", "SuppressTokens", "MinLength"):
        monkeypatch.delattr(getattr(transformers, f"{kind}LogitsProcessor"), "__call__")
    for kind in ("Temperature", "TopK", "TopP", "MinP"):
        monkeypatch.delattr(getattr(transformers, f"{kind}LogitsWarper"), "__call__")
    monkeypatch.delattr(torch, "multinomial")
    options = {**CUTS[1], **EDITS[4], "min_new_tokens": 12, "eos_token_id": 2, "do_sample": True}
    assert generate(model, **options, **FUSED).shape == (2, 18)
    with pytest.raises(NotImplementedError):
        generate(model, **options)


def test_returned_sequences_are_independent_draws(model):
    options = {"do_sample": True, "top_k": 8, "max_new_tokens": 1, "num_return_sequences": 1500}
    torch.manual_seed(2)
    out = generate(model, PROMPTS[:1], **options, **WITH_SCORES, **FUSED)
    assert_distributed(out.sequences[:, -1].cpu().numpy(), out.scores[0][0].softmax(0).tolist())


def test_seeds(model):
    def sampled(**options):
        return generate(model, PROMPTS[:1] * 2, do_sample=True, **options, **FUSED).tolist()

    transformers.set_seed(3)
    first, second = sampled(), sampled()
    torch.manual_seed(3)
    generate(model, **FUSED)  # greedy, so it leaves the generator alone
    assert sampled() == first != second
    seeded = sampled(extra_params={"seed": 7})
    assert seeded[0] != seeded[1] == sampled(extra_params={"seed": 8})[0]


class Streamer:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens)

    def end(self):
        self.events.append(torch.tensor(-1))


def test_ends_padding_and_streamers(model):
    plain = generate(model, repetition_penalty=3.0)
    ends = [plain[0, 7].item(), plain[1, 10].item()]
    runs = []
    for how in ({}, FUSED):
        streamer = Streamer()
        out = generate(model, repetition_penalty=3.0, eos_token_id=ends, streamer=streamer, **how)
        runs.append((out.tolist(), [event.tolist() for event in streamer.events]))
    assert runs[0] == runs[1]
    assert out.shape[1] < plain.shape[1]
    assert PAD in out[:, -1]


def test_stopping_criteria_see_the_scores(model):
    def after_four(input_ids, scores, **kwargs):
        assert scores[-1].shape == (2, VOCAB)
        return torch.full((2,), len(scores) == 4, device=input_ids.device)

    options = {"stopping_criteria": [after_four], **WITH_SCORES}
    actual = generate(model, **options, **FUSED)
    assert_same_output(actual, generate(model, **options))
    assert len(actual.scores) == 4


def test_embeddings_as_the_prompt(model):
    embeddings = model.get_input_embeddings()(torch.tensor(PROMPTS[:1], device=model.device))
    options = {"inputs_embeds": embeddings, "max_new_tokens": 6, "min_new_tokens": 2}
    assert model.generate(**options, **FUSED).tolist() == model.generate(**options).tolist()


def test_an_encoder_decoder(model):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCAB, decoder_start_token_id=PAD, **sizes)
    torch.manual_seed(0)
    network = transformers.T5ForConditionalGeneration(config).eval().to(model.device)
    options = {"repetition_penalty": 2.5, "encoder_no_repeat_ngram_size": 1, "min_new_tokens": 12}
    expected = generate(network, **options, **WITH_SCORES)
    assert_same_output(generate(network, **options, **WITH_SCORES, **FUSED), expected)


def test_extra_params_add_our_own_samplers(model):
    options = {"extra_params": {"presence_penalty": 1e4}, "max_new_tokens": 40}
    for row in generate(model, **options, **FUSED)[:, 6:].tolist():
        assert len(set(row)) == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"num_beams": 2, "do_sample": True}, "beam search"),
        ({"prompt_lookup_num_tokens": 3}, "assisted decoding"),
        ({"penalty_alpha": 0.5}, "penalty_alpha"),
        ({"do_sample": True, "extra_params": {"top_k": 3}}, "extra_params has top_k"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        generate(model, **options, **FUSED)


def test_an_assistant_is_refused_and_not_ignored(model):
    with pytest.raises(ValueError, match="assistant_model"):
        generate(model, PROMPTS[:1], assistant_model=model, **FUSED)


def test_nan_logits_raise(model):
    with pytest.raises(nextok.StatusError, match="NAN"):
        generate(model, logits_processor=[lambda ids, scores: scores.sqrt()], **FUSED)


@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=names
)
def test_the_processor_follows_any_search(model, search):
    params = nextok.Params(repetition_penalty=0.8, no_repeat_ngram_size=4)
    processor = nextok.transformers.LogitsProcessor(params)
    for prompts in (PROMPTS[:1], [[8, 3, 8, 3]]):
        actual = generate(model, prompts, logits_processor=[processor], **search)
        options = {"repetition_penalty": 0.8, "no_repeat_ngram_size": 4, **search}
        assert actual.tolist() == generate(model, prompts, **options).tolist()


def test_the_processor_skips_padding_and_outgrows_its_sampler(model):
    prompts = torch.tensor([[0, 1]], device=model.device)
    params = nextok.Params(repetition_penalty=2, frequency_penalty=1, temperature=0.5)
    processor = nextok.transformers.LogitsProcessor(params, attention_mask=prompts != 0)
    for count in (0, 1, 400, 3):
        ids = torch.cat([prompts, prompts.new_full((1, count), 2)], 1).repeat(2, 1)
        scores = processor(ids, torch.full((2, 4), 8.0, device=model.device))
        assert scores.tolist() == [[16, 8, 8 - 2 * count if count else 16, 16]] * 2


@pytest.mark.parametrize("fields", [{"mirostat_tau": 5}, {"temperature": 0}], ids=names)
def test_the_processor_refuses_what_needs_the_draw(fields):
    with pytest.raises(ValueError, match=names(fields)):
        nextok.transformers.LogitsProcessor(nextok.Params(**fields))


@pytest.mark.parametrize("options", CUTS[:4] + EDITS[1:5] + EDITS[6:7], ids=names)
def test_from_generation_config_has_the_scores_of_transformers(model, options):
    options = {"eos_token_id": NEVER, "do_sample": True, **options, "renormalize_logits": False}
    if "suppress_tokens" in options:
        options["suppress_tokens"] = [4, 8]
    torch.manual_seed(4)
    out = generate(model, PROMPTS[:1], **options, **WITH_SCORES)
    params = nextok.Params.from_generation_config(transformers.GenerationConfig(**options))
    sampler = nextok.Sampler(VOCAB)
    sampler.start(0, params, PROMPTS[0])
    for logits, scores, token in zip(out.logits, out.scores, out.sequences[0, 6:], strict=True):
        np.testing.assert_allclose(sampler.process(logits.cpu(), [0]), scores.cpu(), rtol=1e-6)
        sampler.append(0, token.item())


def test_greedy_text_of_a_real_model():
    folder = model_folder()
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer([PROMPT, "Once upon a time"], padding=True, return_tensors="pt")

    def texts(**options):
        return tokenizer.batch_decode(network.generate(**inputs, max_new_tokens=16, **options))

    found = []
    for options in (
        {"repetition_penalty": 1.3, "min_new_tokens": 16},
        {"no_repeat_ngram_size": 3, "bad_words_ids": [tokenizer.encode(" of war")]},
    ):
        found.append(texts(**options, **FUSED))
        assert found[-1] == texts(**options)
    assert found[0] != found[1]


def test_the_examples_in_the_docs():
    test_docs.test_examples("docs/integrations.md")
