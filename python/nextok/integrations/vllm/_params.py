"""What a request's SamplingParams mean to nextok."""

from typing import Any

from nextok import _native
from nextok._params import Params
from nextok.integrations._head_limits import most_rows
from nextok.integrations._options import LONGEST_THOUGHT, Options

_SAME_NAME = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "min_tokens",
)
# vLLM acts on these too (a drafter uses the temperature), so `vllm_xargs` may not replace them.
_RESERVED = (*_SAME_NAME, "seed", "allowed_tokens", "bad_words", "stop_tokens", "thinking_budget")
OPTIONS = Options("vLLM", "vllm_xargs", frozenset(_RESERVED))

_WIDEST_BOUNDED_TOP_K = 256
_BOUNDED_OPTIONS = ("dry_", "no_repeat_ngram_")


def convert(sampling: Any, seed: int | None, config: Any) -> Params:
    fields = {name: getattr(sampling, name) for name in _SAME_NAME}
    fields["allowed_tokens"] = sampling.allowed_token_ids
    fields["bad_words"] = sampling.bad_words_token_ids
    if sampling.min_tokens:  # stopping is the scheduler's job
        # A model's configuration can name an end token for which it has no logit.
        vocab_size = config.model_config.get_vocab_size()
        fields["stop_tokens"] = [t for t in sampling.all_stop_token_ids if 0 <= t < vocab_size]
    if sampling.thinking_token_budget is not None:
        fields |= _thinking(sampling.thinking_token_budget, config.reasoning_config)
    return Params(**fields | OPTIONS.keywords(sampling.extra_args), seed=seed)


def _thinking(budget: int, reasoning: Any) -> dict[str, Any]:
    if reasoning is None:  # the Python front end refuses such a request, but others may not
        raise ValueError("thinking_token_budget needs --reasoning-parser or --reasoning-config")
    return {
        "thinking_budget": min(budget, LONGEST_THOUGHT),
        "thinking_start": reasoning.reasoning_start_token_ids,
        "thinking_end": reasoning.reasoning_end_token_ids,
        "thinking_natural_end": reasoning.natural_reasoning_end_token_ids,
    }


def head_rows(sampling: Any, config: Any) -> int:
    if not _suits_head(sampling, config):
        return 0
    top_p = 1 if sampling.min_p > 0 else sampling.top_p  # vLLM clears a greedy request's cuts
    return most_rows(config.device_config.device_type, sampling.top_k, top_p)


def _suits_head(sampling: Any, config: Any) -> bool:
    """Whether docs/head.md lists the request as fast. A head gives the right results for any
    other too, but from whole rows, and vLLM's matmul computes those faster."""
    model, speculation = config.model_config, config.speculative_config
    options = OPTIONS.keywords(sampling.extra_args)
    is_greedy = sampling.temperature == 0
    has_logprobs = sampling.logprobs is not None or bool(sampling.logprob_token_ids)
    if (
        sampling.thinking_token_budget is not None
        or not all(name.startswith(_BOUNDED_OPTIONS) for name in options)
        or (speculation and (options or sampling.bad_words_token_ids))
        or (has_logprobs and (is_greedy or model.logprobs_mode.startswith("raw")))
    ):
        return False
    if is_greedy or sampling.min_p > 0 or 0 < sampling.top_k <= _WIDEST_BOUNDED_TOP_K:
        return True
    rejects = speculation and speculation.draft_sample_method == "probabilistic"
    return sampling.top_k <= 0 and not (has_logprobs or rejects)


def stock_feature(sampling: Any, config: Any) -> str | None:
    """What the request asks for that only vLLM's own sampler has, custom processors aside."""
    if _too_many(sampling.logprobs):
        return f"more than {_native.MAX_TOP_LOGPROBS} logprobs"
    if sampling.trace_decode_token_ids is not None:
        return "trace_decode_token_ids"
    if config.watermark_config is not None and sampling.watermarking is not False:
        return "a watermark"
    return None


def allows_stock_features(config: Any) -> bool:
    """Whether the engine admits any request for which `stock_feature` finds something."""
    model = config.model_config
    return bool(
        _too_many(model.max_logprobs)
        or model.enable_trace_replay
        or config.watermark_config is not None
    )


def _too_many(logprobs: int | None) -> bool:
    return logprobs is not None and not 0 <= logprobs <= _native.MAX_TOP_LOGPROBS
