"""Follows the runner's requests. nextok's slots are the runner's, which never move."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.logger import init_logger
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from nextok._params import Params
from nextok._sampler import Sampler
from nextok.integrations._hooks import wrap
from nextok.integrations._isolation import Arrival, start_all
from nextok.integrations._logprobs import WantedLogprobs
from nextok.integrations.vllm import _params
from nextok.integrations.vllm._stock import Stock

_logger = init_logger("vllm.nextok")

# Most of vLLM's slots are idle most of the time, so each starts small and grows when it must.
_RESERVED_HISTORY = 2048


class Requests:
    """A preempted request leaves its slot, and comes back as a new one with all of its tokens.

    Attributes:
        served: For each slot, whether its rows are nextok's.
        head_rows: The most rows of a step in which a head is faster for them, or 0.
    """

    def __init__(self, runner: Any, stock: Stock) -> None:
        self.sampler = Sampler(
            runner.vocab_size,
            runner.max_num_reqs,
            device=runner.device,
            reserved_history=_RESERVED_HISTORY,
        )
        self.served = np.zeros(runner.max_num_reqs, bool)
        self.head_rows = np.zeros(runner.max_num_reqs, np.int32)
        self.logprobs = WantedLogprobs(runner.max_num_reqs, MAX_LOGPROB_TOKEN_IDS)
        self._stock = stock
        self._config = runner.vllm_config
        self._states = runner.req_states
        self._arriving: dict[int, Params | Exception] = {}
        runner.sampler.add_request = self._route
        wrap(runner, "add_requests", self._add_requests)
        wrap(self._states, "remove_request", self._remove_request)

    def _route(self, slot: int, sampling: Any) -> None:
        """Chooses the request's sampler. An exception from here would end the engine."""
        self.served[slot], self.head_rows[slot] = False, 0
        self.logprobs.clear(slot)
        try:
            if feature := self._stock.offer(slot, sampling):
                _params.OPTIONS.refuse_with(sampling.extra_args, feature)
                self._stock.serve(slot, sampling)
            else:
                seed = self._stock.stand_by(slot, sampling)
                self._arriving[slot] = _params.convert(sampling, seed, self._config)
                if ids := sampling.logprob_token_ids:  # they take the place of the leading tokens
                    self.logprobs.set(slot, 0, ids)
                elif sampling.logprobs is not None:
                    self.logprobs.set(slot, sampling.logprobs)
        except Exception as error:
            self._stock.stand_by(slot)
            self._arriving[slot] = error

    def _add_requests(self, add: Callable[[Any], None], step: Any) -> None:
        """The runner gives its sampler a request's parameters, but not its tokens."""
        self._arriving.clear()  # the run that measures memory adds requests that never start
        add(step)
        arrivals = []
        for new in step.scheduled_new_reqs:
            slot = self._states.req_id_to_index[new.req_id]
            if (params := self._arriving.get(slot)) is None:
                continue
            self.served[slot] = True
            if isinstance(params, Exception):
                self._refuse(new.req_id, slot, params)
            else:
                self.head_rows[slot] = _params.head_rows(new.sampling_params, self._config)
                tokens, length = new.prefill_token_ids, new.prompt_len
                arrivals.append(Arrival(new.req_id, slot, params, tokens[:length], tokens[length:]))
        start_all(self.sampler, arrivals, self._refuse)

    def _refuse(self, request: str, slot: int, error: Exception) -> None:
        _logger.error("Request %s fails: %s: %s", request, type(error).__name__, error)
        self.sampler.stop(slot)  # its first row then has the status BAD_SLOT, which ends it

    def _remove_request(self, remove: Callable[[str], int | None], request: str) -> int | None:
        """Frees what a long history took. A short one is not worth a launch."""
        slot = remove(request)
        if slot is not None and self._states.num_computed_tokens_np[slot] > _RESERVED_HISTORY:
            self.sampler.stop(slot)
        return slot
