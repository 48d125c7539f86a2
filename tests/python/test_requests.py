"""Params from OpenAI's, llama.cpp's and transformers' requests."""

import dataclasses
import json
import math

import pytest

from nextok import Params, Sampler

BAN = -math.inf
PIECES = ["<s>", "</s>", "a", "b", "c", " ", " a", "ab", "\n", "a\n", ":", "ba", "cab", "1", " c"]


class Tokenizer:
    """What the readers use of a transformers tokenizer. It takes the longest piece that fits."""

    eos_token_id = 1

    def __len__(self):
        return len(PIECES)

    def decode(self, tokens, clean_up_tokenization_spaces):
        return "".join(PIECES[token] for token in tokens)

    def encode(self, text, add_special_tokens, split_special_tokens=False):
        tokens = [0] * add_special_tokens
        while text:
            piece = max(filter(text.startswith, PIECES), key=len)
            tokens, text = [*tokens, PIECES.index(piece)], text.removeprefix(piece)
        return tokens


TOKENIZER = Tokenizer()
LLAMA = Params(
    temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, penalty_window=64, convention="llama_cpp"
)
NO_CUTS = {"top_k": 0, "top_p": 1, "min_p": 0}


def check(actual, base, **fields):
    assert actual == dataclasses.replace(base, **fields)
    Sampler(100).start(0, actual)


# ---- OpenAI -------------------------------------------------------------------------------------


def test_an_openai_body_as_clients_send_it():
    body = json.loads("""{
        "model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": true, "n": 2,
        "max_tokens": 9, "stop": ["x"], "logprobs": true, "tools": null, "best_of": 2,
        "response_format": {"type": "text"}, "use_beam_search": false, "guided_json": null,
        "temperature": 0.5, "top_p": null, "top_k": -1, "seed": -1, "bad_words": [],
        "presence_penalty": 1, "frequency_penalty": 0.25, "logit_bias": {"17": -100, "3": 2.5}
    }""")
    fields = {"presence_penalty": 1, "frequency_penalty": 0.25, "logit_bias": {17: -100, 3: 2.5}}
    check(Params.from_openai(body), Params(), temperature=0.5, **fields)
    check(Params.from_openai({}), Params())


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"seed": 0}, {"seed": 0}),
        ({"seed": 4294967295}, {"seed": 4294967295}),
        ({"sampling_seed": 3, "min_new_tokens": 2}, {"seed": 3, "min_tokens": 2}),
        ({"top_k": 20.0, "min_p": 0.1}, {"top_k": 20, "min_p": 0.1}),
        ({"extra_body": {"repetition_penalty": 1.1}}, {"repetition_penalty": 1.1}),
        ({"allowed_token_ids": [4, 5]}, {"allowed_tokens": [4, 5]}),
        ({"stop_token_ids": [7], "min_tokens": 4}, {"stop_tokens": [7, 1], "min_tokens": 4}),
        ({"ignore_eos": True, "min_tokens": 4}, {"stop_tokens": [], "min_tokens": 4}),
        ({"bad_words": [" a", "b"]}, {"bad_words": [[2], [6], [3]]}),
    ],
    ids=str,
)
def test_the_fields_of_vllm_and_sglang(body, fields):
    params = Params.from_openai(body, tokenizer=TOKENIZER, convention="sglang")
    check(params, Params(convention="sglang", stop_tokens=[1]), **fields)


# ---- llama.cpp ----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"prompt": "Hi", "n_predict": 5, "temperature": None, "grammar": "", "tfs_z": 1.0}, {}),
        ({"seed": -1, "top_n_sigma": -1, "mirostat": 0, "mirostat_tau": 5}, {}),
        ({"seed": 4294967295, "dry_base": 0.5, "dry_sequence_breakers": ["\n"]}, {}),
        ({"seed": 7, "min_keep": 0}, {"seed": 7, "min_keep": 0}),
        (
            {"temperature": -1, "top_k": -5, "top_p": 1.5, "min_p": -1},
            {"temperature": 0, **NO_CUTS},
        ),
        (
            {"repeat_penalty": 1.1, "repeat_last_n": -1},
            {"repetition_penalty": 1.1, "penalty_window": -1},
        ),
        ({"logit_bias": [[5, 1.0], [6, False], [5, 0.5]]}, {"logit_bias": {5: 1.5, 6: BAN}}),
        ({"logit_bias": {"5": -2, "6": False}}, {"logit_bias": {5: -2, 6: BAN}}),
        (
            {"dry_multiplier": 0.8, "dry_penalty_last_n": 99, "dry_sequence_breakers": []},
            {"dry_multiplier": 0.8, "dry_window": 99},
        ),
        (
            {"mirostat": 2, "repeat_penalty": 2, "dynatemp_range": 1, "logit_bias": [[5, 1]]},
            {"mirostat_tau": 5, "logit_bias": {5: 1}, **NO_CUTS},
        ),
        ({"samplers": ["top-k", "temp"], "xtc_probability": 1}, {**NO_CUTS, "top_k": 40}),
        ({"samplers": "pm"}, {"top_k": 0, "temperature": 1}),
        ({"samplers": []}, {**NO_CUTS, "temperature": 1}),
        ({"samplers": "xkypmte"}, {}),  # those out of order are off
        ({"samplers": "mtk"}, {"top_p": 1}),  # top-k's place makes no difference here
        ({"samplers": "tkpm"}, {"convention": "transformers"}),
        ({"samplers": "tx", "temperature": 0, "xtc_probability": 1}, {**NO_CUTS, "temperature": 0}),
        ({"adaptive_target": 0.3}, {}),  # the default chain does not have it
        ({"adaptive_target": 0.3, "samplers": "akpmt"}, {"adaptive_target": 0.3}),
    ],
    ids=str,
)
def test_a_llama_cpp_body(body, fields):
    check(Params.from_llama_cpp(body), LLAMA, **fields)


def test_llama_cpp_biases_text_and_bans_the_end():
    body = {"logit_bias": [["aab", 1], ["1", 2], [2, 0.5]], "ignore_eos": True}
    params = Params.from_llama_cpp(body, tokenizer=TOKENIZER)
    check(params, LLAMA, logit_bias={2: 1.5, 7: 1, 13: 2, 1: BAN}, stop_tokens=[1])
    body = {"logit_bias": {"c": False, "1": 2}, "ignore_eos": True}
    params = Params.from_llama_cpp(body, tokenizer=TOKENIZER, eos_tokens=[8, 9])
    check(params, LLAMA, logit_bias={4: BAN, 1: 2, 8: BAN, 9: BAN}, stop_tokens=[8, 9])


def breakers(*strings):
    body = {"dry_multiplier": 1, "dry_sequence_breakers": list(strings)}
    sequences = Params.from_llama_cpp(body, tokenizer=TOKENIZER).dry_breakers
    return ["|".join(PIECES[token] for token in sequence) for sequence in sequences]


def test_breakers_are_the_tokens_that_contain_or_begin_them():
    assert breakers("ab") == ["a|b", " a|b", "ab", "ba|b", "cab"]
    assert breakers("", "\n", "a\n") == ["\n", "a\n", "a|\n", " a|\n", "ba|\n"]
    assert breakers("1" * 50) == ["|".join("1" * 21)]


def test_the_default_breakers():
    params = Params.from_llama_cpp({"dry_multiplier": 1}, tokenizer=TOKENIZER)
    assert params.dry_breakers == ((8,), (9,), (10,))


# ---- transformers -------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        ({"temperature": 0.6, "top_p": 0.9, "typical_p": 0.5}, {"temperature": 0, "top_k": 0}),
        ({"do_sample": True, "top_k": None, "num_beams": 1, "max_length": 99}, {}),
        ({"do_sample": True, "top_k": 0, "eta_cutoff": 1.0, "top_p": 2}, {"top_k": 0}),
        ({"do_sample": True, "min_length": 9}, {"min_tokens": 5}),
        ({"do_sample": True, "min_length": 9, "min_new_tokens": 2}, {"min_tokens": 2}),
        ({"do_sample": True, "presence_penalty": 1.5}, {"presence_penalty": 1.5}),
        (
            {"do_sample": True, "eos_token_id": 2, "bad_words_ids": [[2], [2, 3]]},
            {"stop_tokens": [2], "bad_words": [[2, 3]]},
        ),
        (
            {"do_sample": True, "sequence_bias": {(4,): 1.0, (5, 6): BAN}, "suppress_tokens": [7]},
            {"logit_bias": {4: 1, 7: BAN}, "bad_words": [[5, 6]]},
        ),
    ],
    ids=str,
)
def test_a_generation_config(config, fields):
    params = Params.from_generation_config(config, prompt_length=4)
    check(params, Params(top_k=50, convention="transformers"), **fields)


# ---- Refusals -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("source", "body"),
    [
        ("openai", {"use_beam_search": True}),
        ("openai", {"best_of": 3}),
        ("openai", {"top_a": 0.2}),
        ("openai", {"dry_multiplier": 0.8}),
        ("openai", {"custom_logit_processor": "x"}),
        ("openai", {"response_format": {"type": "json_object"}}),
        ("openai", {"logit_bias": {"cat": 1}}),
        ("openai", {"bad_words": ["cat"]}),
        ("openai", {"min_tokens": 3}),
        ("llama_cpp", {"mirostat": 1}),
        ("llama_cpp", {"mirostat_tau": 0, "mirostat": 2}),
        ("llama_cpp", {"tfs_z": 0.9}),
        ("llama_cpp", {"grammar": 'root ::= "a"'}),
        ("llama_cpp", {"samplers": ["top_k", "infill"]}),
        ("llama_cpp", {"samplers": "mpt"}),
        ("llama_cpp", {"samplers": "pp"}),
        ("llama_cpp", {"samplers": "ke", "repeat_penalty": 1.1}),
        ("llama_cpp", {"samplers": "etp", "presence_penalty": 1}),
        ("llama_cpp", {"ignore_eos": True}),
        ("llama_cpp", {"logit_bias": [["cat", 1]]}),
        ("llama_cpp", {"dry_sequence_breakers": None, "dry_multiplier": 1}),
        ("generation_config", {"num_beams": 4}),
        ("generation_config", {"forced_eos_token_id": 0}),
        ("generation_config", {"guidance_scale": 1.5}),
        ("generation_config", {"begin_suppress_tokens": [3]}),
        ("generation_config", {"sequence_bias": [[[1, 2], 0.5]]}),
        ("generation_config", {"min_length": 5}),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(source, body):
    with pytest.raises(ValueError, match=f"^{next(iter(body))} "):
        getattr(Params, f"from_{source}")(body)


@pytest.mark.parametrize(
    ("source", "body"),
    [
        ("openai", {"temperature": "0.7"}),
        ("openai", {"top_k": 1.5}),
        ("openai", {"seed": True}),
        ("openai", {"logit_bias": [[1, 2]]}),
        ("openai", {"bad_words": "cat"}),
        ("llama_cpp", {"logit_bias": [[1, True]]}),
        ("llama_cpp", {"logit_bias": [1, 2]}),
        ("llama_cpp", {"ignore_eos": "false"}),
        ("generation_config", {"bad_words_ids": [["cat"]]}),
    ],
    ids=str,
)
def test_a_value_of_the_wrong_type_is_refused_by_name(source, body):
    with pytest.raises(TypeError, match=next(iter(body))):
        getattr(Params, f"from_{source}")(body)
