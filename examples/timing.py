"""Replays a generation's logits through nextok and through transformers' own sampling code."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

import nextok
from engine import Request, Step, start


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time until the work is done, not just queued."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def time_nextok(sampler: nextok.Sampler, requests: list[Request], steps: list[Step]) -> float:
    """The median, over steps, of the seconds that a token took."""
    start(sampler, requests)
    times = [
        seconds(partial(step.sample, sampler), step.logits.device) / len(running(step))
        for step in steps
    ]
    for slot, request in enumerate(requests):
        if sampler.history(slot).output != request.output:
            raise RuntimeError("the same logits and seed gave different tokens")
    return statistics.median(times)


def time_transformers(requests: list[Request], steps: list[Step]) -> float:
    """As time_nextok. A processor has one setting for a whole batch, so each row runs alone."""
    chains = [processors(request.params) for request in requests]
    times = []
    for position, step in enumerate(steps):
        device, draws = step.logits.device, []
        for row in running(step):
            request = requests[row]
            history = torch.tensor([request.prompt + request.output[:position]], device=device)
            logits, greedy = step.logits[row : row + 1], request.params.temperature == 0
            draws.append(partial(draw, chains[row], history, logits, banned(step, row), greedy))
        times.append(seconds(lambda draws=draws: [run() for run in draws], device) / len(draws))
    return statistics.median(times)


def running(step: Step) -> list[int]:
    return [slot for slot in step.slots if slot >= 0]


def banned(step: Step, row: int) -> torch.Tensor | None:
    """The row's grammar mask as booleans. Unpacking it is not charged to transformers."""
    if step.mask is None or step.mask_rows[row] < 0:
        return None
    words, width = step.mask[step.mask_rows[row]], step.logits.shape[1]
    bits = ((words[:, None] >> torch.arange(32, device=words.device)) & 1).flatten()[:width]
    return torch.nn.functional.pad(bits, (0, width - len(bits))) == 0


def processors(params: nextok.Params) -> transformers.LogitsProcessorList:
    """What `generate` would build. transformers has no frequency or presence penalty to run."""
    chain = transformers.LogitsProcessorList()
    if params.repetition_penalty != 1:
        chain.append(transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty))
    if params.temperature not in (0, 1):
        chain.append(transformers.TemperatureLogitsWarper(params.temperature))
    if params.top_k > 0:
        chain.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        chain.append(transformers.TopPLogitsWarper(params.top_p))
    if params.min_p > 0:
        chain.append(transformers.MinPLogitsWarper(params.min_p))
    return chain


def draw(
    chain: transformers.LogitsProcessorList,
    history: torch.Tensor,
    logits: torch.Tensor,
    bans: torch.Tensor | None,
    greedy: bool,
) -> torch.Tensor:
    scores = logits.float()
    if bans is not None:
        scores = scores.masked_fill(bans, -torch.inf)
    scores = chain(history, scores)
    return scores.argmax(dim=-1) if greedy else torch.multinomial(scores.softmax(dim=-1), 1)
