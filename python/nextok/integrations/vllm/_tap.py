"""A model's LM head: whether a `nextok.Head` can stand in for it, and skipping its matmul."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from nextok._head import Head
from nextok.integrations._head_limits import MOST_ROWS
from nextok.integrations._hooks import wrap
from nextok.integrations._logit_trace import LogitTrace, UnservedError

_logger = init_logger("vllm.nextok")


class Tap:
    """Sits in each of a model's `LogitsProcessor` layers, which multiply by the head's weight.

    Attributes:
        head: None until `prepare` has found that one fits.
        vocab_size: The head's rows, less vLLM's padding.
        skips: While this is set, the model gives logits of no rows, and `take` has their states.
    """

    def __init__(self, model: Any, name: str, heads: dict[object, Head]) -> None:
        """`heads` is shared by an engine's taps, since a drafter may use the model's weight."""
        self.head: Head | None = None
        self.vocab_size = 0
        self.skips = False
        self._model, self._name, self._heads = model, name, heads
        self._is_settled = False
        self._trace: LogitTrace | None = None
        self._traced: tuple[Any, ...] = ()
        self._place: object = None
        self._hidden: torch.Tensor | None = None

    def leave_dense(self, reason: object) -> None:
        self._is_settled = True
        _logger.warning("nextok leaves the LM head of %s dense, because %s", self._name, reason)

    def prepare(self, compute_logits: Callable[[Any], Any], hidden: torch.Tensor) -> None:
        """The first call watches one pass, to see what the model does to its head's output."""
        if self._is_settled:
            return
        self._is_settled = True
        for module in self._model.modules():
            if hasattr(module, "_get_logits"):
                wrap(module, "_get_logits", functools.partial(self._get_logits, module))
        self._trace = trace = LogitTrace()
        trace.end(compute_logits(hidden[:1]))
        self._trace = None
        try:
            self.head = self._make_head(trace)
        except UnservedError as reason:
            self.leave_dense(reason)
        else:
            _logger.info("nextok bounds the LM head of %s: %r", self._name, self.head)

    def take(self) -> torch.Tensor | None:
        """The last pass's hidden states, or None if that pass computed its logits."""
        hidden, self._hidden = self._hidden, None
        return hidden

    def _make_head(self, trace: LogitTrace) -> Head:
        if not self._traced:
            raise UnservedError("its logits do not come from the matmul of vLLM's LogitsProcessor")
        processor, layer, bias = self._traced
        _require_plain(processor, layer)
        form = trace.form(self._model, bias)
        key = form.key(layer.weight)
        if key not in self._heads:
            self._heads[key] = _with_scratch(form.head(layer.weight.detach()), layer.weight)
        self._place, self.vocab_size = _place(layer, bias), processor.org_vocab_size
        return self._heads[key]

    def _get_logits(
        self,
        processor: Any,
        multiply: Callable[..., Any],
        hidden: torch.Tensor,
        layer: Any,
        bias: torch.Tensor | None,
        *rest: Any,
    ) -> Any:
        if self.skips and _place(layer, bias) == self._place:
            self._hidden = hidden
            return hidden.new_empty((0, self.vocab_size))  # a scale or softcap launches nothing
        if self.skips:
            _logger.warning_once("nextok leaves another LM head of %s dense", self._name)
        logits = multiply(hidden, layer, bias, *rest)
        if self._trace is None:
            return logits
        self._traced = (processor, layer, bias)
        return self._trace.begin(logits)


def _place(layer: Any, bias: torch.Tensor | None) -> object:
    """A head keeps its weight alive, so no other weight can have this address."""
    return layer.weight.data_ptr(), None if bias is None else bias.data_ptr()


def _require_plain(processor: Any, layer: Any) -> None:
    if type(processor) is not LogitsProcessor:
        raise UnservedError(f"it is adapted by {type(processor).__name__}")
    if type(layer.quant_method) not in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod):
        raise UnservedError(f"it is quantised by {type(layer.quant_method).__name__}")
    if layer.tp_size > 1:
        raise UnservedError(f"it is sharded over {layer.tp_size} ranks")


def _with_scratch(head: Head, weight: torch.Tensor) -> Head:
    """Allocates now, so that vLLM counts the memory as it sizes its cache, and no step waits."""
    if weight.is_cuda:
        for doublings in range((MOST_ROWS["cuda"] - 1).bit_length() + 1):
            head.logits(weight.new_zeros((1 << doublings, head.hidden_size)))
    return head
