"""When the model and its drafter draw through a `nextok.Head`, and when its copy is made anew."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger

from nextok._head import Head
from nextok._params import Params
from nextok._results import Result
from nextok._sampler import Sampler
from nextok.integrations._head_limits import MOST_ROWS
from nextok.integrations._hooks import wrap
from nextok.integrations.vllm._requests import Requests
from nextok.integrations.vllm._tap import Tap

_logger = init_logger("vllm.nextok")

# The worker's methods after which the weights may differ. vLLM writes them through `.data`.
_WRITERS = (
    "wake_up",
    "reload_weights",
    "reset_weights",
    "update_weights",
    "finish_weight_update",
    "apply_model",
)


class Heads:
    """
    Attributes:
        tap: The model's.
        most_rows: A step with more rows of logits runs the dense matmul.
        made: Every head, the drafter's too.
    """

    def __init__(self, worker: Any, requests: Requests) -> None:
        runner = self._runner = worker.model_runner
        self._requests = requests
        self._are_outdated = False
        self.most_rows = MOST_ROWS[runner.device.type]
        self.made: dict[object, Head] = {}
        self.tap = Tap(runner.model, "the model", self.made)
        if reason := _need_for_logits(runner):
            self.tap.leave_dense(reason)
        wrap(runner, "_dummy_sampler_run", self._dummy_sampler_run)
        wrap(runner, "sample", self._sample)
        wrap(runner, "finish_requests", self._finish_requests)
        for name in _WRITERS:
            wrap(worker, name, self._write)
        wrap(runner.model, "load_weights", self._write)  # which trainers call directly
        if (drafter := worker.get_draft_model()) is not None:
            wrap(drafter, "load_weights", self._write)
            _Drafter(runner, Tap(drafter, "the drafter", self.made), self.most_rows)

    def _write(self, write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._are_outdated = True
        return write(*args, **kwargs)

    def _finish_requests(self, finish: Callable[[Any], None], step: Any) -> None:
        """A head that has noticed some other write is right, but slow. Asking it waits for the
        device, which costs nothing once the last request has left."""
        finish(step)
        if step.finished_req_ids and not self._runner.req_states.num_reqs:
            self._are_outdated |= any(head.usage().stale for head in self.made.values())

    def _refresh(self) -> None:
        self._are_outdated = False
        for head in self.made.values():
            try:
                head.refresh()
            except MemoryError as error:  # the head is then stale, and so is tried again
                _logger.warning("nextok computes whole rows until it can copy the head: %s", error)

    def _dummy_sampler_run(self, run: Callable[[Any], None], hidden_states: torch.Tensor) -> None:
        """This is part of the run that measures memory. The GPU's worker names the argument."""
        self.tap.prepare(self._runner.model.compute_logits, hidden_states)
        run(hidden_states)

    def _sample(self, sample: Callable[..., Any], hidden: Any, batch: Any, grammars: Any) -> Any:
        """Also comes before each step's drafting, whose graphs cannot refresh."""
        self.tap.prepare(self._runner.model.compute_logits, hidden)
        if self._are_outdated:
            self._refresh()
        most_rows = self._requests.head_rows[batch.idx_mapping_np].min(initial=self.most_rows)
        self.tap.skips = self.tap.head is not None and batch.logits_indices.shape[0] <= most_rows
        if self.tap.skips and grammars is not None:  # which vLLM drops for logits of no rows
            self._runner.structured_outputs_worker.apply_grammar_bitmask(
                None, batch, grammars.structured_output_request_ids, grammars.grammar_bitmask
            )
        try:
            return sample(hidden, batch, grammars)
        finally:
            self.tap.skips = False


def _need_for_logits(runner: Any) -> str | None:
    """Why the engine itself must have the model's logits at every step."""
    speculation = runner.vllm_config.speculative_config
    if runner.masked_token_ids is not None:
        return "vLLM masks some of its tokens"
    if runner.sampler.compute_nans:
        return "VLLM_COMPUTE_NANS_IN_LOGITS needs every logit"
    if envs.VLLM_BATCH_INVARIANT:
        return "under VLLM_BATCH_INVARIANT small batches must round as large ones do"
    if speculation and speculation.enable_adaptive_verification:
        return "adaptive verification writes its masks into the logits"
    return None


class _Drafter:
    """Takes over a drafter's greedy choice, which vLLM captures in its graphs."""

    def __init__(self, runner: Any, tap: Tap, most_rows: int) -> None:
        speculator = self._speculator = runner.speculator
        self._tap, self._most_rows = tap, most_rows
        self._slots = runner.max_num_reqs
        self._sampler: Sampler | None = None
        if speculator.draft_logits is not None or speculator.acceptance_estimator is not None:
            tap.leave_dense("its probabilities need every logit")
        elif speculator.use_local_argmax_reduction:
            tap.leave_dense("it has use_local_argmax_reduction")
        else:
            wrap(speculator, "sample_draft", self._sample_draft)

    def _sample_draft(
        self,
        sample: Callable[..., torch.Tensor],
        hidden: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        *args: Any,
        spec_step_idx: int = 0,
        **kwargs: Any,
    ) -> torch.Tensor:
        def compute_logits(states: torch.Tensor) -> Any:
            return self._speculator.compute_draft_logits(states, spec_step_idx)

        tap = self._tap
        tap.prepare(compute_logits, hidden)  # vLLM runs each shape once before it captures it
        if tap.head is not None and self._sampler is None:
            self._sampler = Sampler(tap.vocab_size, self._slots, 1, hidden.device)
            self._sampler.start_many(range(self._slots), Params(temperature=0))
        if self._sampler is None or len(hidden) > self._most_rows:
            return sample(hidden, positions, slots, *args, spec_step_idx=spec_step_idx, **kwargs)
        tap.skips = True
        try:
            logits = compute_logits(hidden)
        finally:
            tap.skips = False
        states = tap.take()
        rows, head = (logits, None) if states is None else (states, tap.head)
        # Padding rows have the slot -1, and cost nothing. A row that fails drafts token 0.
        tokens = slots.new_empty(len(rows), dtype=torch.int64)
        out = Result(tokens=tokens, status=slots.new_empty(len(rows), dtype=torch.int32))
        self._sampler.sample(rows, slots, append=False, head=head, out=out)
        return tokens
