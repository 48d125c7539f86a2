"""What the three ways of decoding share: a generation's arguments, and its sampler."""

import copy
import dataclasses
import importlib
from typing import Any

from nextok._frameworks import Array
from nextok.integrations._head_limits import most_rows
from nextok.integrations.transformers import _extra_params
from nextok.integrations.transformers._constraint import Constraint
from nextok.integrations.transformers._frames import GenerateCall
from nextok.integrations.transformers._fusion import Fusion
from nextok.integrations.transformers._head import HeadTap, warn_of_dense_head
from nextok.integrations.transformers._rollout import Rollout
from nextok.integrations.transformers._slots import holding_back, started
from nextok.requests import Fields

transformers: Any = importlib.import_module("transformers")


@dataclasses.dataclass(frozen=True)
class Generation:
    """The arguments of one `generate`, read and checked.

    Attributes:
        config: A copy of the call's, for the loop.
        processors: transformers' list, less what `extra` replaces.
        criteria: transformers' list, with the stop strings and the stop tokens of `extra`.
        arguments: The rest of the loop's keywords, such as the streamer and the model's inputs.
    """

    model: Any
    call: GenerateCall
    config: Any
    processors: list[Any]
    criteria: Any
    extra: Fields
    constraint: Constraint | None
    rollout: Rollout
    wants_head: bool
    arguments: dict[str, Any]

    def tap(self, model: Any) -> HeadTap:
        """For the model or its assistant."""
        tap, config = HeadTap(model), self.config
        shows_rows = config.return_dict_in_generate and (
            config.output_scores or config.output_logits
        )
        if self.wants_head and shows_rows and model is self.model:
            warn_of_dense_head(model, "output_scores and output_logits need every logit")
        elif self.wants_head and len(self.call.prompts) <= (most := self._most_head_rows()):
            tap.attach(self.call.prompts.device, most)
        return tap

    def _most_head_rows(self) -> int:
        config = self.call.config
        cuts = {"top_k": config.top_k, "top_p": config.top_p} | self.extra
        top_p = cuts["top_p"] if config.do_sample and cuts["top_p"] is not None else 1
        return most_rows(self.call.prompts.device.type, cuts["top_k"] or 0, top_p)

    def masks(self, drafts: Array = None) -> dict[str, Array]:
        return self.constraint.masks(drafts) if self.constraint else {}

    def empty_scores(self) -> tuple[Array, ...] | None:
        """None unless the caller asked for the scores."""
        return () if self.config.return_dict_in_generate and self.config.output_scores else None


def leaving_the_draw(config: Any) -> Any:
    """Told to be greedy, a loop asks its processor's result for the argmax and for nothing else."""
    config = copy.copy(config)
    config.do_sample = False
    return config


class FusedSampler:
    """A sampler that does the work of a generation's processors, and of its `extra_params`.

    It is made from the first logits, since no config reliably gives their width.

    Attributes:
        slots: One for each row. The sampler has `spare` more after them.
        before: The processors that are not fused, and must run first.
    """

    def __init__(self, generation: Generation, logits: Array, spare: int = 0) -> None:
        call, extra, vocab_size = generation.call, generation.extra, logits.shape[1]
        processors = list(generation.processors)
        last = processors[-1] if processors else None
        self._normalises = type(last) is transformers.LogitNormalization
        if self._normalises:  # which changes the scores but not the draw
            processors.pop()
        do_sample = bool(call.config.do_sample)
        padding = call.padding() if _extra_params.reads_the_prompt(extra) else None
        fusion = Fusion(processors, call.prompts, vocab_size, do_sample, extra, padding)
        params = _extra_params.joined(fusion.fields, extra, do_sample)
        eos_tokens = call.eos_tokens() if "min_tokens" in extra else []
        params = holding_back(params, eos_tokens, vocab_size)
        self.sampler, self.slots = started(params, call.prompts, fusion.skipped(), logits, spare)
        self.before = fusion.before

    def scores(self, values: Array, slots: Array, masks: dict[str, Array]) -> Array:
        """What `output_scores` shows. A failure is left to the draw to report."""
        scores = self.sampler.process(values, slots, **masks, status=slots.new_empty(len(slots)))
        return scores.log_softmax(-1) if self._normalises else scores
