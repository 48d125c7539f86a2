"""A request's parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn


class _FrozenDict(dict[int, float]):
    """A dict that cannot change, so that Params can be hashed."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("Params cannot be changed; use dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


_NO_BIAS = _FrozenDict()


def as_tuple(values: Any, name: str, kind: str) -> tuple[Any, ...]:
    """A copy of an array or of any iterable."""
    plain = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(plain, str | bytes) or not isinstance(plain, Iterable):
        raise TypeError(f"{name} is {values!r}; it must be {kind}")
    return tuple(plain)


@dataclass(frozen=True, slots=True, kw_only=True)
class Params:
    """How one request is sampled. Every default is "off".

    The lists are copied. Values are checked when a slot takes them, in `start` or `update`.

    Attributes:
        temperature: At least 0. Below 1e-5 the first kept token is taken.
        top_k: Keep exactly the first k tokens. 0, -1 or the vocabulary's size keep all.
        top_p: Keep a token if the mass ranked before it is below this share.
        min_p: Keep a token that is at least this likely relative to the first.
        repetition_penalty: Above 0. Divides a seen token's positive value, multiplies any other.
        frequency_penalty: Subtracted once for each time that a token was seen.
        presence_penalty: Subtracted once from a token that was seen.
        penalty_window: Penalties see the last n tokens of prompt + output; -1 is all.
        logit_bias: Token id to the value added to its logit; -inf bans the token.
        allowed_tokens: Every other token is banned. May not be empty.
        min_tokens: Stop tokens are banned until the output is this long.
        stop_tokens: The tokens that end a request.
        seed: Any integer in [-2**63, 2**64). None takes one from the operating system.
        convention: Whose order of edits and cuts, and whose scope of penalties: "vllm",
            "transformers", "sglang", "tokenspeed", "llama_cpp" or "tenstorrent".
        dropped_prompt: How many tokens came before the prompt that is passed with these
            parameters. `Sampler.history` sets it, so that a long request resumes exactly.
        dropped_output: Likewise for the output. Above 0, the prompt must be empty.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int = -1
    logit_bias: Mapping[int, float] | None = _NO_BIAS
    allowed_tokens: Iterable[int] | None = None
    min_tokens: int = 0
    stop_tokens: Iterable[int] | None = ()
    seed: int | None = None
    convention: str = "vllm"
    dropped_prompt: int = 0
    dropped_output: int = 0

    def __post_init__(self) -> None:
        if type(self.logit_bias) is not _FrozenDict:
            object.__setattr__(self, "logit_bias", _frozen_bias(self.logit_bias))
        if self.stop_tokens is None:
            object.__setattr__(self, "stop_tokens", ())
        for name in ("allowed_tokens", "stop_tokens"):
            tokens = getattr(self, name)
            if tokens is not None and type(tokens) is not tuple:
                object.__setattr__(self, name, as_tuple(tokens, name, "a list of token ids"))


def _frozen_bias(bias: object) -> _FrozenDict:
    if bias is None:
        return _NO_BIAS
    if not isinstance(bias, Mapping):
        raise TypeError(f"logit_bias is {bias!r}; it must be a mapping from token ids to values")
    return _FrozenDict(bias)
