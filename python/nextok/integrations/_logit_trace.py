"""Finds what a model does to its LM head's output, by watching one forward pass.

Configs cannot be trusted to tell: `logits_scaling` divides in some models and multiplies in others,
and a few models ban tokens or drop columns there.
"""

import importlib
import itertools
from typing import Any, NamedTuple

from nextok._frameworks import Array
from nextok._head import Head

torch: Any = importlib.import_module("torch")

_CASTS = ("to", "float", "type_as", "contiguous", "clone")


class UnservedError(Exception):
    """A `nextok.Head` cannot stand in for this LM head. The message says why."""


class LogitForm(NamedTuple):
    """The logits are softcap((weight @ hidden + bias) * scale)."""

    bias: Array
    scale: float
    softcap: float | None

    def key(self, weight: Array) -> tuple[Any, ...]:
        """Equal for two layers that one `Head` serves."""
        places = [(t.data_ptr(), t.dtype, t.shape) for t in (weight, self.bias) if t is not None]
        return (*places, self.scale, self.softcap, torch.get_num_threads())

    def head(self, weight: Array) -> Head:
        threads = torch.get_num_threads()
        try:
            return Head(weight, self.bias, scale=self.scale, softcap=self.softcap, threads=threads)
        except (TypeError, ValueError) as error:
            raise UnservedError(f"nextok.Head refuses it: {error}") from error


class LogitTrace:
    """The operations between the head's output and the model's."""

    def __init__(self) -> None:
        self._steps: list[tuple[str, Any]] = []
        self._latest: Array = None  # while a pass is running
        self._is_returned = False

    def begin(self, head_output: Array) -> Array:
        """Gives the tensor that the model must go on with."""
        self._steps = [] if self._latest is None else [("the head again", None)]
        return self._watch(head_output)

    def _watch(self, tensor: Array) -> Array:
        self._latest = tensor.as_subclass(_Watched)
        self._latest.logit_trace = self
        return self._latest

    def record(self, name: str, arguments: tuple[Any, ...], has_options: bool, result: Any) -> Any:
        """Only a chain, in which each step takes the result of the one before, can be read."""
        name = name.strip("_")
        is_plain = arguments[0] is self._latest and (name in _CASTS or not has_options)
        operand = arguments[1] if len(arguments) > 1 else None
        self._steps.append((name if is_plain else f"an indirect {name}", operand))
        is_new = isinstance(result, torch.Tensor) and result is not self._latest  # not in place
        return self._watch(result) if is_new else result

    def end(self, logits: Array) -> Array:
        """Takes the logits that the model returned, and gives them as a plain tensor."""
        self._is_returned, self._latest = logits is self._latest, None
        with torch._C.DisableTorchFunctionSubclass():
            return logits.as_subclass(torch.Tensor)

    def form(self, model: Any, bias: Array) -> LogitForm:
        """`bias` is the head's own. c * tanh(a * x) is a scale of a * c under a softcap of c."""
        factors = [1.0]  # before the tanh, and after it
        for name, operand in self._steps:
            is_factor = isinstance(operand, int | float) and operand > 0
            if name in ("mul", "rmul", "imul") and is_factor:
                factors[-1] *= operand
            elif name in ("div", "truediv", "itruediv") and is_factor:
                factors[-1] /= operand
            elif name == "tanh" and len(factors) == 1:
                factors.append(1.0)
            elif name == "add" and factors == [1] and bias is None and _is_bias(operand, model):
                bias = operand.view(-1)
            elif name not in _CASTS:
                raise UnservedError(f"the model applies {name} to its output")
        if not self._is_returned:
            raise UnservedError("the first pass did not show how the model's logits come from it")
        if len(factors) == 1:
            return LogitForm(bias, factors[0], None)
        return LogitForm(bias, factors[0] * factors[1], factors[1])


def _is_bias(operand: Any, model: Any) -> bool:
    """Anything but the model's own vector could differ at the next step."""
    is_own = any(operand is own for own in itertools.chain(model.buffers(), model.parameters()))
    return is_own and operand.shape[-1:] == (operand.numel(),)


class _Watched(torch.Tensor):  # type: ignore[misc]
    """Computes as any tensor does, and tells its trace."""

    logit_trace: LogitTrace

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            watched = next((a for a in args if isinstance(a, cls)), None)
            if watched is None or _only_reads(function.__name__, result):
                return result
            return watched.logit_trace.record(function.__name__, args, bool(kwargs), result)


def _only_reads(name: str, result: Any) -> bool:
    """As asking for a shape does. A kernel that writes in place gives None, or takes an address."""
    if result is None:
        return name == "__get__"
    return not isinstance(result, torch.Tensor) and name != "data_ptr"
