"""Loads a language model from the Hugging Face hub or a folder, for the examples."""

import inspect
import sys
from dataclasses import dataclass
from functools import cached_property

import llguidance
import llguidance.hf
import torch
import transformers

import nextok


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() and "cuda" in nextok.backends() else "cpu"


@dataclass
class Model:
    network: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase

    @classmethod
    def load(cls, name: str, device: str, dtype: torch.dtype = torch.float32) -> "Model":
        """Downloads the model on first use; the hub's client draws the progress bars."""
        if device == "cuda" and default_device() != "cuda":
            sys.exit("--device cuda needs a GPU, and CUDA builds of nextok and PyTorch.")
        print(f"Loading {name} (downloaded on first use)", file=sys.stderr, flush=True)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot load {name}; give a name on the hub or a folder.\n{error}")
        return cls(network.to(device).requires_grad_(False), tokenizer)

    @property
    def vocab_size(self) -> int:
        """Many models pad their logits with columns that are no token. nextok ignores those."""
        return min(len(self.tokenizer), self.network.config.get_text_config().vocab_size)

    @property
    def stop_tokens(self) -> list[int]:
        listed = self.network.generation_config.eos_token_id
        tokens = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return sorted({token for token in tokens if token is not None})

    def new_cache(self) -> transformers.Cache:
        return transformers.DynamicCache(config=self.network.config)

    def logits(
        self, tokens: torch.Tensor, cache: transformers.Cache, rows: int, **inputs: torch.Tensor
    ) -> torch.Tensor:
        """Feeds [batch, length] tokens into the cache, and gives the last `rows` of logits."""
        # transformers is renaming this argument.
        renamed = "cache" in inspect.signature(self.network.forward).parameters
        inputs["cache" if renamed else "past_key_values"] = cache
        return self.network(tokens, use_cache=True, logits_to_keep=rows, **inputs).logits

    @cached_property
    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(self.tokenizer, n_vocab=self.vocab_size)

    def matcher(self, schema: dict[str, object]) -> llguidance.LLMatcher:
        """A grammar that allows only one line of JSON that fits the schema."""
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=layout)
        return llguidance.LLMatcher(self.grammar_tokenizer, grammar)

    def encode(self, message: str) -> list[int]:
        """A chat turn if the model has a chat template, or else the bare text."""
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode(message + "\n")
        chat = [{"role": "user", "content": message}]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        """Holds back a character whose last bytes have not been drawn yet."""
        text = self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text.rstrip("\N{REPLACEMENT CHARACTER}")


def advance(matcher: llguidance.LLMatcher, tokens: list[int]) -> None:
    """llguidance raises nothing when a matcher fails, so ask it."""
    for token in tokens:
        # A matcher that has reached its grammar's end allows a stop token, but consumes no more.
        if not matcher.is_stopped():
            matcher.consume_token(token)
    if matcher.is_error():
        raise RuntimeError(f"the grammar failed: {matcher.get_error()}")
