"""On logits recorded from distilgpt2: transformers' own processors, and speculation."""

from pathlib import Path

import numpy as np
import pytest

import nextok
from harness import host, listed

MODEL = "distilbert/distilgpt2"
PROMPT = "One fish, two fish, red fish, blue fish. One fish, two fish, red fish, blue fish. One"
SETTINGS = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "presence_penalty": 0.2, "seed": 3}
LENGTH = 32


@pytest.fixture(scope="session")
def recording():
    """The prompt, the tokens that plain decoding drew, and the logits that each came from."""
    folder = model_folder()
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    prompt, rows = inputs.input_ids[0].tolist(), []
    sampler = nextok.Sampler(model.config.vocab_size, backend="reference")
    sampler.start(0, nextok.Params(**SETTINGS), prompt=prompt)

    def record_and_choose(_, scores):
        rows.append(scores[0].numpy().copy())
        scores[0, sampler.sample(scores, [0]).tokens.item()] = np.inf
        return scores

    processors = transformers.LogitsProcessorList([record_and_choose])
    model.generate(**inputs, logits_processor=processors, do_sample=False, max_new_tokens=LENGTH)
    return prompt, sampler.history(0).output, np.stack(rows)


def model_folder():
    """Asks the hub only once, as its client otherwise retries for minutes on an offline host."""
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    if not all(isinstance(hub.try_to_load_from_cache(MODEL, name), str) for name in files):
        try:
            hub.model_info(MODEL, timeout=5)
        except Exception as error:  # the type depends on the hub's HTTP client
            pytest.skip(f"{MODEL} is not cached and cannot be downloaded: {error!r}")
    paths = [hub.hf_hub_download(MODEL, name) for name in files]
    return Path(paths[0]).parent


PROCESSOR_SETTINGS = [
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3},
    {"temperature": 1.4, "top_p": 0.8, "logit_bias": {11: 2.5, 13: -4.0, 262: -np.inf}},
    {"temperature": 1.2, "top_k": 2000, "min_p": 0.01, "repetition_penalty": 0.9},
    {"top_p": 0.95, "min_p": 0.002, "logit_bias": {5916: 30.0}, "repetition_penalty": 1.1},
    {"top_k": 5, "min_tokens": 16, "stop_tokens": [5916, 11]},
]


def transformers_processors(settings, prompt_length):
    """In the order in which `generate` applies them."""
    import transformers

    makers = {
        "logit_bias": lambda bias: transformers.SequenceBiasLogitsProcessor(
            [[[token], value] for token, value in bias.items()]
        ),
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "min_tokens": lambda count: transformers.MinNewTokensLengthLogitsProcessor(
            prompt_length, count, settings["stop_tokens"]
        ),
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    chain = [make(settings[name]) for name, make in makers.items() if name in settings]
    return transformers.LogitsProcessorList(chain)


@pytest.mark.parametrize("settings", PROCESSOR_SETTINGS, ids=str)
def test_process_agrees_with_transformers(backend, recording, settings):
    import torch

    prompt, output, rows = recording
    processors = transformers_processors(settings, len(prompt))
    for position in range(0, LENGTH, 4):
        row, so_far = rows[[position]], output[:position]
        # In float64, or transformers' own rounding would move its top-p boundary.
        expected = processors(torch.tensor([prompt + so_far]), torch.tensor(row).double()).numpy()
        sampler = backend.started(row.size, prompt, so_far, convention="transformers", **settings)
        actual = host(sampler.process(backend.put(row), [0]))
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def look_up(tokens, count):
    """What followed the last token the previous time that it came."""
    earlier = [i for i, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    return (tokens[earlier[-1] + 1 :] + [0] * count)[:count] if earlier else [0] * count


@pytest.mark.parametrize("most", [1, 4])
def test_speculation_gives_the_same_text(backend, recording, most):
    """The rows after a wrong draft are not the model's, and must make no difference."""
    prompt, expected, rows = recording
    sampler = backend.started(rows.shape[1], prompt, **SETTINGS)
    output, accepted, drafted = [], 0, 0
    while len(output) < LENGTH:
        drafts = look_up(prompt + output, min(most, LENGTH - len(output) - 1))
        logits = backend.put(rows[None, len(output) : len(output) + len(drafts) + 1])
        out = sampler.verify(logits, [0], backend.put(np.array([drafts], int)))
        output += [token for token in listed(out.tokens)[0] if token >= 0]
        accepted, drafted = accepted + listed(out.accepted)[0], drafted + len(drafts)
    assert output == sampler.history(0).output == expected
    assert 0 < accepted < drafted
