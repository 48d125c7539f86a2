"""nextok inside transformers' `generate`. Importing this imports PyTorch and transformers."""

import copy
import dataclasses
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from nextok import _native
from nextok._frameworks import Array
from nextok._fusion import Fusion
from nextok._params import Params
from nextok._results import Result, Status
from nextok._sampler import Sampler

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

__all__ = ["LogitsProcessor", "generate"]

_GREEDY_BELOW = 1e-5
# What asks for each way of decoding that is not one token after another.
_OTHER_MODES = {
    "assisted_generation": "assisted decoding (assistant_model, prompt_lookup_num_tokens, "
    "assistant_early_exit or use_mtp)",
    "constrained_beam_search": "constrained beam search (constraints or force_words_ids)",
    "contrastive_search": "contrastive search (penalty_alpha)",
    "dola_generation": "DoLa (dola_layers)",
    **dict.fromkeys(["beam_search", "beam_sample", "group_beam_search"], "beam search (num_beams)"),
}


def generate(
    model: Any,
    input_ids: Array,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    extra_params: Mapping[str, Any] | None = None,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=nextok.transformers.generate)`.

    transformers' own loop runs the model, and one nextok step replaces its processors and its draw.
    Processors that nextok lacks, and those before them, still run in PyTorch first.

    Args:
        extra_params: Fields of `Params` to set besides, such as `{"dry_multiplier": 0.8}`. Give it
            to `model.generate`. With a `seed`, row i has seed + i.
    """
    withheld = _withheld_arguments(model)
    _check_supported(model, generation_config, withheld.get("assistant_model"))
    if not isinstance(extra_params, Mapping | None):
        raise TypeError(f"extra_params is {extra_params!r}; it must map fields of Params to values")
    longest = max(generation_config.max_length, stopping_criteria.max_length or 0)
    step = _Step(logits_processor, generation_config, extra_params or {}, longest)
    # Told to be greedy, the loop asks the step's result for its argmax and for nothing else.
    config = copy.copy(generation_config)
    config.do_sample = config.output_scores = False
    criteria = stopping_criteria
    if step.scores is not None:
        criteria = _CriteriaWithScores(stopping_criteria, step)
    for name in ("streamer", "synced_gpus"):
        if name in withheld:
            model_kwargs.setdefault(name, withheld[name])
    output = model._sample(input_ids, step, criteria, config, **model_kwargs)
    step.raise_for_status()
    if step.scores is None:
        return output
    # The loop may have run one step past the end, and taken it back.
    steps = output.sequences.shape[1] - input_ids.shape[1]
    return dataclasses.replace(output, scores=step.scores[:steps])


def _withheld_arguments(model: Any) -> Mapping[str, Any]:
    """The streamer and the like, which `model.generate` gives its own loops but no custom one.

    They can be found only in its frame. Without them a streamer would stay silent, and its reader
    would wait for ever.
    """
    code = inspect.unwrap(transformers.GenerationMixin.generate).__code__
    frame = inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        raise TypeError("nextok.transformers.generate must be model.generate's custom_generate=")
    given = [frame.f_locals[name] for name in ("synced_gpus", "assistant_model", "streamer")]
    return dict(model._extract_generation_mode_kwargs(None, {}, *given))


def _check_supported(model: Any, config: Any, assistant_model: Any) -> None:
    mode = config.get_generation_mode(assistant_model).value
    if mode not in ("greedy_search", "sample"):
        raise ValueError(
            f"nextok.transformers.generate cannot do {_OTHER_MODES.get(mode, mode)}; "
            "it does greedy decoding and sampling"
        )
    if type(model)._sample is not transformers.GenerationMixin._sample:
        raise ValueError(
            f"{type(model).__name__} has a decoding loop of its own, which "
            "nextok.transformers.generate cannot replace; use nextok.transformers.LogitsProcessor"
        )


def _seeds(seed: int | None, rows: int) -> list[int]:
    """From PyTorch's generator unless there is a seed, so that `torch.manual_seed` repeats them."""
    if seed is None:
        return list(torch.randint(2**63 - 1, (rows,), device="cpu").tolist())
    return [seed] + [(seed + row) % 2**64 for row in range(1, rows)]


def _started(
    params: Params, seeds: list[int], prompts: Array, scores: Array, max_history: int
) -> tuple[Sampler, Array]:
    """A sampler for scores like these with a request for each row, and the rows' slots."""
    rows, vocab_size = scores.shape
    sequences = [*(params.dry_breakers or ()), *(params.bad_words or ())]
    sampler = Sampler(
        vocab_size,
        rows,
        min(max_history, _native.MAX_HISTORY),
        scores.device,
        threads=torch.get_num_threads(),
        max_logit_bias=max(len(params.logit_bias or ()), 1),
        max_stop_tokens=max(len(tuple(params.stop_tokens or ())), 1),
        max_sequence_tokens=max(sum(len(tuple(tokens)) + 1 for tokens in sequences), 1),
    )
    each = [dataclasses.replace(params, seed=seed) for seed in seeds]
    sampler.start_many(range(rows), each, prompts.contiguous() if prompts.numel() else None)
    return sampler, torch.arange(rows, dtype=torch.int32, device=scores.device)


class _Drawn:
    """Stands in for a step's scores: their argmax is known already, with no pass over them."""

    def __init__(self, tokens: Array) -> None:
        self.tokens = tokens

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return args[0].tokens if function is torch.argmax else NotImplemented


class _Step:
    """Takes the place of the list of processors in transformers' loop, and draws the tokens too."""

    def __init__(
        self, processors: Any, config: Any, extra_params: Mapping[str, Any], max_length: int
    ) -> None:
        self._processors = list(processors)
        last = self._processors[-1] if self._processors else None
        self._normalises = type(last) is transformers.LogitNormalization
        if self._normalises:  # which changes the scores but not the draw
            self._processors.pop()
        self._samples = bool(config.do_sample)
        self._extra_params = extra_params
        self._max_length = max_length
        self._has_started = False
        keeps_scores = config.return_dict_in_generate and config.output_scores
        self.scores: tuple[Array, ...] | None = () if keeps_scores else None

    def _start(self, prompts: Array, logits: Array) -> None:
        """Waits for the first logits, since no config reliably gives their width."""
        rows, vocab_size = logits.shape
        fusion = Fusion(self._processors, prompts, vocab_size, self._samples)
        if twice := sorted(fusion.fields.keys() & self._extra_params.keys()):
            raise ValueError(
                f"extra_params has {', '.join(twice)}, which the generation config sets too; "
                "set each in one place"
            )
        base = {"convention": "transformers", "temperature": float(self._samples)}
        params = Params(**{**base, **fusion.fields, **self._extra_params})
        # Greedy decoding leaves PyTorch's generator alone, as it does in transformers.
        seeds = _seeds(params.seed if self._samples or self._extra_params else 0, rows)
        max_history = max(self._max_length, prompts.shape[1]) + 1
        self._sampler, self._slots = _started(params, seeds, fusion.prompts, logits, max_history)
        self._before = fusion.before
        self._status, self._flags = torch.zeros_like(self._slots), torch.zeros_like(self._slots)
        self._has_started = True

    def __call__(self, input_ids: Array, logits: Array) -> _Drawn:
        if not self._has_started:
            self._start(input_ids, logits)
        values = self._before(input_ids, logits).contiguous()
        if self.scores is not None:
            scores = self._sampler.process(values, self._slots)
            self.scores += (scores.log_softmax(-1) if self._normalises else scores,)
        tokens = input_ids.new_empty(len(input_ids))
        self._sampler.sample(values, self._slots, out=Result(tokens=tokens, status=self._status))
        self._flags |= self._status  # read once at the end, so that no step waits for the device
        return _Drawn(tokens)

    def raise_for_status(self) -> None:
        """A score of +inf is how some processors force a token, and is no fault."""
        if self._has_started:
            Result(status=self._flags & ~int(Status.INF)).raise_for_status()


class _CriteriaWithScores(transformers.StoppingCriteriaList):  # type: ignore[misc]
    """Shows stopping criteria the scores, which the step keeps instead of the loop."""

    def __init__(self, criteria: Any, step: _Step) -> None:
        super().__init__(criteria)
        self._step = step

    def __call__(self, input_ids: Array, scores: Any, **kwargs: Any) -> Any:
        return super().__call__(input_ids, self._step.scores, **kwargs)


class LogitsProcessor(transformers.LogitsProcessor):  # type: ignore[misc]
    """Applies a `Params`' edits, temperature and cuts, and leaves the draw to transformers.

    Pass `top_k=0` to `generate` too, or its default of 50 cuts further. The first call's tokens are
    the prompt, so use a new processor for each `generate`.

    Args:
        attention_mask: The prompts' mask, so that their padding is not penalised.
    """

    def __init__(self, params: Params, attention_mask: Array = None) -> None:
        if not isinstance(params, Params):
            raise TypeError(f"params is {params!r}; it must be a nextok.Params")
        if params.mirostat_tau > 0 or params.adaptive_target >= 0:
            raise ValueError(
                "params has mirostat_tau or adaptive_target, which steer by nextok's own draws; "
                "use nextok.transformers.generate with extra_params"
            )
        if params.temperature < _GREEDY_BELOW and not params.dynatemp_range:
            raise ValueError(
                f"params.temperature is {params.temperature}; a processor does not draw, so leave "
                "it at 1 and pass do_sample=False to generate"
            )
        self._params = params
        self._attention_mask = attention_mask
        self._prompts: Array = None
        self._seen: Array = None

    def __call__(self, input_ids: Array, scores: Array) -> Array:
        if self._prompts is None or not _begins_with(input_ids, self._prompts):
            self._start(input_ids, input_ids.shape[1], scores)
        elif input_ids.shape[1] > self._sampler.max_history:
            self._start(input_ids, self._prompts.shape[1], scores)
        elif _begins_with(input_ids, self._seen):
            self._append(input_ids[:, self._seen.shape[1] :])
        else:  # beams have changed places, or drafts were taken back
            self._sampler.rewind(self._slots, self._sampler.max_history)
            self._append(input_ids[:, self._prompts.shape[1] :])
        self._seen = input_ids.clone()
        return self._sampler.process(scores.contiguous(), self._slots).to(scores.dtype)

    def _start(self, input_ids: Array, prompt_length: int, scores: Array) -> None:
        prompts = input_ids[:, :prompt_length].clone()
        skipped = (prompts >= scores.shape[1]) | self._padding(prompts)
        seeds = _seeds(self._params.seed if self._params.xtc_probability else 0, len(prompts))
        room = 2 * input_ids.shape[1] + 256
        self._sampler, self._slots = _started(
            self._params, seeds, prompts.masked_fill(skipped, -1), scores, room
        )
        self._prompts = prompts
        self._append(input_ids[:, prompt_length:])

    def _append(self, tokens: Array) -> None:
        if tokens.numel():
            self._sampler.append(self._slots, tokens)

    def _padding(self, prompts: Array) -> Array:
        mask = self._attention_mask
        if mask is None:
            return False
        if mask.ndim != 2 or mask.shape[1] != prompts.shape[1] or len(prompts) % len(mask):
            raise ValueError(
                f"attention_mask has shape {tuple(mask.shape)}; the prompts have "
                f"{tuple(prompts.shape)}"
            )
        # generate repeats each prompt for its beams or its returned sequences.
        return mask.to(prompts.device).repeat_interleave(len(prompts) // len(mask), 0) == 0


def _begins_with(tokens: Array, beginning: Array) -> bool:
    first = tokens[:, : beginning.shape[1]]
    return bool(first.device == beginning.device and first.equal(beginning))
