"""A very small inference engine. `generate` is the loop that any engine runs around nextok."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import llguidance
import llguidance.numpy
import torch

import nextok
from models import Model, advance


@dataclass
class Request:
    prompt: list[int]
    params: nextok.Params
    max_tokens: int
    matcher: llguidance.LLMatcher | None = None
    output: list[int] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        stopped = bool(self.output) and self.output[-1] in self.params.stop_tokens
        return stopped or len(self.output) >= self.max_tokens


@dataclass
class Step:
    """The arguments of one call to the sampler, kept so that the demo can time them afterwards."""

    logits: torch.Tensor
    slots: list[int]
    mask: torch.Tensor | None
    mask_rows: list[int] | None

    def sample(self, sampler: nextok.Sampler) -> nextok.Result:
        # One call bans, penalises, cuts and draws every row, each with its own slot's
        # parameters, and appends each token to that slot's history.
        return sampler.sample(self.logits, self.slots, mask=self.mask, mask_rows=self.mask_rows)


def start(sampler: nextok.Sampler, requests: list[Request]) -> None:
    """Request i lives in slot i, which holds its parameters and the history its penalties see."""
    for slot, request in enumerate(requests):
        sampler.start(slot, request.params, prompt=request.prompt)


def generate(model: Model, sampler: nextok.Sampler, requests: list[Request]) -> Iterator[Step]:
    """Runs the requests as one batch, and yields each time that their outputs have grown."""
    start(sampler, requests)
    decoder = Decoder(model, [request.prompt for request in requests])
    while not all(request.finished for request in requests):
        # A finished request keeps its row of the batch. Slot -1 makes it a padding row.
        slots = [-1 if request.finished else slot for slot, request in enumerate(requests)]
        step = Step(decoder.next_logits(), slots, *grammar_masks(model, requests))
        result = step.sample(sampler)
        result.raise_for_status()

        decoder.feed(result.tokens)
        for request, token in zip(requests, result.tokens.tolist(), strict=True):
            if not request.finished:
                request.output.append(token)
                if request.matcher:
                    advance(request.matcher, [token])
        yield step
    for slot in range(len(requests)):
        sampler.stop(slot)


def grammar_masks(
    model: Model, requests: list[Request]
) -> tuple[torch.Tensor, list[int]] | tuple[None, None]:
    """llguidance's masks, which nextok reads as they are, and each request's row (-1: none)."""
    rows = [i if r.matcher and not r.finished else -1 for i, r in enumerate(requests)]
    if max(rows) < 0:
        return None, None
    mask = llguidance.numpy.allocate_token_bitmask(len(requests), model.vocab_size)
    for request, row in zip(requests, rows, strict=True):
        if row >= 0:
            llguidance.numpy.fill_next_token_bitmask(request.matcher, mask, row)
    return torch.from_numpy(mask).to(model.network.device), rows


class Decoder:
    """The model's side of the loop: a left-padded batch and its key-value cache."""

    def __init__(self, model: Model, prompts: list[list[int]]) -> None:
        self.model, self.cache = model, model.new_cache()
        width = max(map(len, prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(padded, device=model.network.device)
        self.fresh, self.attention = tokens.clamp(min=0), (tokens >= 0).long()

    def next_logits(self) -> torch.Tensor:
        positions = (self.attention.cumsum(dim=1) - 1).clamp(min=0)[:, -self.fresh.shape[1] :]
        return self.model.logits(
            self.fresh, self.cache, rows=1, attention_mask=self.attention, position_ids=positions
        )[:, -1]

    def feed(self, tokens: torch.Tensor) -> None:
        self.fresh = tokens[:, None].long()
        self.attention = torch.cat([self.attention, torch.ones_like(self.fresh)], dim=1)
