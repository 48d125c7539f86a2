"""The sampling back end. One graph serves any requests, and nothing waits for the device."""

from collections.abc import Iterator
from typing import Any

import torch
from tokenspeed.runtime.sampling import registry
from tokenspeed.runtime.sampling.backends.base import SamplingBackend
from tokenspeed.runtime.utils import get_colorful_logger

from nextok._results import Result
from nextok.integrations import _trees
from nextok.integrations._hooks import require_fit
from nextok.integrations.tokenspeed import VARIABLE, _failures
from nextok.integrations.tokenspeed._requests import Requests, Row

_logger = get_colorful_logger("tokenspeed.nextok")


def install() -> None:
    registry.register_backend("nextok", Backend)
    registry._resolve_backend_name = lambda _: "nextok"  # the command line takes no new name


def _misfits(config: Any) -> Iterator[str]:
    if config.enable_speculative_sampling:
        yield "--enable-speculative-sampling"
    if config.logprob_order != "torch":
        yield f"--logprob-order {config.logprob_order}"


def _without_dummies(candidates: torch.Tensor) -> torch.Tensor:
    """A request that has just been recovered or transferred gets copies of its last token as
    drafts. The engine keeps one token of that step, so a slot must not accept more."""
    return candidates.masked_fill((candidates == candidates[:, :1]).all(1, keepdim=True), -1)


class Backend(SamplingBackend):  # type: ignore[misc]
    """The padding rows of a graph name slots that no request ever has. Their status is not read."""

    supports_tree_verify = True

    def __init__(self, config: Any) -> None:
        require_fit(VARIABLE, _misfits(config))
        super().__init__(config)
        self.requests = Requests(config)
        self._step_ids: list[str] = []
        self._continuing: list[tuple[int, Row]] = []
        rows, nodes = config.max_bs, config.max_bs * config.max_draft_tokens_per_req
        # In one buffer, so that one broadcast makes the ranks agree.
        sizes = [rows, rows, nodes, nodes]
        self._shared = torch.zeros(sum(sizes), dtype=torch.int32, device=config.device)
        self._status, self._lengths, self._tokens, self._path = torch.split(self._shared, sizes)
        self._ones = torch.ones_like(self._lengths)
        _logger.info("nextok is the sampler: %r", self.requests.sampler)

    def prepare_step(
        self,
        request_ids: list[str],
        request_pool_indices: list[int],
        sampling_params_list: list[Any],
        num_tokens_per_req: int = 1,
    ) -> None:
        rows = list(zip(request_ids, request_pool_indices, sampling_params_list, strict=True))
        self._step_ids = request_ids
        self._continuing = [(i, row) for i, row in enumerate(rows) if not self.requests.is_new(row)]
        self.requests.start(filter(self.requests.is_new, rows))
        self.requests.make_room(num_tokens_per_req)

    def prepare_capture(self, bs: int, num_tokens_per_req: int = 1) -> None:
        self._continuing = []

    def sample(self, logits_output: Any, sampling_info: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """For the batch's first rows, which are prompts' chunks. This is never in a graph."""
        rows = len(logits_output.next_token_logits)
        # An earlier chunk, or a step before a retraction, left a token that was not accepted.
        self.requests.start(row for index, row in self._continuing if index < rows)
        return self._draw(logits_output, sampling_info, rows)

    def verify(
        self, logits_output: Any, sampling_info: Any, candidates: torch.Tensor, *, tree: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For the rows that decode, with or without drafts."""
        requests, width = candidates.shape
        if width == 1:
            return self._draw(logits_output, sampling_info, requests)
        sampler, nodes = self.requests.sampler, requests * width
        out = Result(
            tokens=self._tokens[:nodes].view(requests, width),
            status=self._status_of(sampling_info, requests),
            emitted=self._lengths[:requests],
        )
        drafts = _trees.drafts(
            _without_dummies(candidates), tree and tree.parents, sampler.vocab_size
        )
        keywords = self._keywords(sampling_info, requests, nodes)
        sampler.verify(logits_output.next_token_logits, out=out, **drafts, **keywords)
        if tree is not None:
            self.accepted_path(requests, width).copy_(_trees.path(out))
        out.tokens.clamp_(min=0)  # the drafter embeds them all, emitted or not
        out.emitted.clamp_(min=1)  # even for a row that failed
        self._finish(logits_output, out)
        return self._tokens[:nodes], out.emitted

    def accepted_path(self, bs: int, num_nodes: int) -> torch.Tensor:
        return self._path[: bs * num_nodes].view(bs, num_nodes)

    def get_packed_output_d2h(
        self, output_tokens: torch.Tensor, output_lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The engine calls this after every step, to start the copies to the host."""
        tokens, lengths, status = (
            array.to("cpu", non_blocking=True, copy=True)
            for array in (output_tokens, output_lengths, self._status[: len(output_lengths)])
        )
        _failures.attach(tokens, status, self._step_ids)
        return tokens, lengths

    def _draw(self, output: Any, info: Any, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        out = Result(tokens=self._tokens[:rows], status=self._status_of(info, rows))
        keywords = self._keywords(info, rows, rows)
        self.requests.sampler.sample(output.next_token_logits, out=out, **keywords)
        self._finish(output, out)
        return out.tokens, self._ones[:rows]

    def _status_of(self, info: Any, requests: int) -> torch.Tensor:
        return self._status[info.batch_row_offset : info.batch_row_offset + requests]

    def _keywords(self, info: Any, requests: int, rows: int) -> dict[str, Any]:
        keywords = {"slots": info.req_pool_indices[:requests]}
        if info.vocab_mask is not None:
            keywords["mask"] = info.vocab_mask[:rows]
        if self.config.enable_output_logprobs:
            keywords |= {"logprobs": 0, "logprobs_mode": "masked"}
        return keywords

    def _finish(self, output: Any, out: Result) -> None:
        self.maybe_broadcast(self._shared)
        if self.config.enable_output_logprobs:
            output.next_token_logprobs = out.logprob.view(-1)
