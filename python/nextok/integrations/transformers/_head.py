"""Draws from a model's hidden states through a `nextok.Head`, in place of its LM head's matmul."""

import copy
import importlib
import warnings
import weakref
from typing import Any, NamedTuple

from nextok._frameworks import Array
from nextok._head import Head
from nextok.integrations._logit_trace import LogitForm, LogitTrace, UnservedError

torch: Any = importlib.import_module("torch")

# A dense matmul is faster than whole rows, which a head computes if it bounds none in these steps.
_TRIAL_STEPS = 8


class _Prepared(NamedTuple):
    head: Head
    made_from: tuple[Any, ...]
    fingerprint: Array


# By the model's linear layer, so that each lasts as long as its model.
_prepared: weakref.WeakKeyDictionary[Any, _Prepared] = weakref.WeakKeyDictionary()


class _StandIn:
    """Runs in place of the LM head. With a `head`, it keeps its input and gives logits of zero."""

    def __init__(self, linear: Any, most_rows: int) -> None:
        self.linear = linear
        self.head: Head | None = None
        self.hidden: Array = None  # of the last pass, unless that leaves the draw to its logits
        self.trace: LogitTrace | None = LogitTrace()
        self._most_rows = most_rows

    def forward(self, hidden: Array) -> Array:
        if self.head is not None and hidden.shape[0] * hidden.shape[1] <= self._most_rows:
            self.hidden = hidden
            return hidden.new_zeros(*hidden.shape[:2], self.linear.out_features)
        logits = self.linear(hidden)
        if self.trace is None or torch.compiler.is_compiling():
            self.hidden = None
            return logits
        self.hidden = hidden
        return self.trace.begin(logits) if logits.ndim == 3 else logits

    def after_the_model(self, model: Any, arguments: Any, output: Any) -> None:
        if self.trace is not None and self.hidden is not None:
            output.logits = self.trace.end(output.logits)


class HeadTap:
    """Takes the hidden states that enter a model's LM head, once it is attached.

    The first forward pass runs the head, to see what the model does to its output. If a `Head` can
    do the same, later passes skip it.

    Attributes:
        model: What the loop must run. It is a shallow copy, since other threads may use the model.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._stand_in: _StandIn | None = None
        self._steps = 0

    def attach(self, device: Any, most_rows: int) -> None:
        """For a sampler on `device`. Steps with more rows run the dense matmul."""
        try:
            linear, path = _find_linear(self.model, device)
        except UnservedError as reason:
            warn_of_dense_head(self.model, reason)
            return
        self._stand_in = _StandIn(linear, most_rows)
        self.model = _with_forward(self.model, path, self._stand_in.forward)
        self.model.register_forward_hook(self._stand_in.after_the_model)

    def inputs(self, logits: Array, processors: list[Any]) -> tuple[Array, Head | None]:
        """What to draw from in place of the last pass's final rows of logits, and its `head=`.

        `processors` are those that must still run on the logits.
        """
        stand_in = self._stand_in
        if stand_in and (trace := stand_in.trace):
            stand_in.trace = None
            try:
                _refuse_processors(processors)
                form = trace.form(self.model, stand_in.linear.bias)
                stand_in.head = _prepare(stand_in.linear, form)
            except UnservedError as reason:
                warn_of_dense_head(self.model, reason)
        if stand_in is None or stand_in.head is None or stand_in.hidden is None:
            return logits, None
        head, positions = stand_in.head, len(logits) // len(stand_in.hidden)
        if self._fails_its_trial(head):
            stand_in.head = None
            warn_of_dense_head(
                self.model, "its bounds cannot serve this request, or a head so narrow"
            )
        return stand_in.hidden[:, -positions:].flatten(0, 1), head

    def _fails_its_trial(self, head: Head) -> bool:
        """The library alone knows what its bounds serve. Asking waits for the device, twice."""
        self._steps += 1
        if self._steps == 1:
            self._bounded_before = head.usage().bounded_rows
        return self._steps == _TRIAL_STEPS + 1 and head.usage().bounded_rows == self._bounded_before


def warn_of_dense_head(model: Any, reason: object) -> None:
    warnings.warn(
        f"head=True leaves the LM head of {type(model).__name__} dense, because {reason}",
        stacklevel=2,
    )


def _refuse_processors(processors: list[Any]) -> None:
    if processors:
        name = getattr(processors[-1], "__name__", type(processors[-1]).__name__)
        raise UnservedError(f"the logits processor {name} needs every logit")


def _find_linear(model: Any, device: Any) -> tuple[Any, list[str]]:
    """The LM head, and the names of the modules that lead to it."""
    linear = model.get_output_embeddings()
    if type(linear) is not torch.nn.Linear:
        raise UnservedError(f"it is a {_full_name(linear)}, and not a plain torch.nn.Linear")
    if type(linear.weight) not in (torch.nn.Parameter, torch.Tensor):
        raise UnservedError(f"its weight is a {_full_name(linear.weight)}, and not a plain tensor")
    if linear._forward_hooks or linear._forward_pre_hooks:
        raise UnservedError("it has hooks")
    if linear.weight.device != device:
        raise UnservedError(f"it is on {linear.weight.device}, and the prompts are on {device}")
    path = next(name for name, module in model.named_modules() if module is linear).split(".")
    for depth in range(len(path) + 1):
        module = model.get_submodule(".".join(path[:depth]))
        if "forward" in vars(module) or module._compiled_call_impl:
            raise UnservedError(f"{type(module).__name__}.forward is wrapped or compiled")
    return linear, path


def _full_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _with_forward(module: Any, path: list[str], forward: Any) -> Any:
    """A copy that shares all but the modules along `path`, of which the last has this `forward`."""
    module = copy.copy(module)
    vars(module).pop("_compiled_call", None)  # transformers' own, which would run the original
    module._forward_hooks = module._forward_hooks.copy()
    if path:
        child = _with_forward(module._modules[path[0]], path[1:], forward)
        module._modules = module._modules | {path[0]: child}
    else:
        module.forward = forward
    return module


def _prepare(linear: Any, form: LogitForm) -> Head:
    """The last generation's `Head`, unless the weights have moved or changed since."""
    weight = linear.weight
    made_from, fingerprint = form.key(weight), _fingerprint(weight)
    last = _prepared.get(linear)
    if last and last.made_from == made_from and last.fingerprint.equal(fingerprint):
        return last.head
    head = form.head(weight)
    _prepared[linear] = _Prepared(head, made_from, fingerprint)
    return head


def _fingerprint(weight: Array) -> Array:
    """The logits of one fixed state. They show a write through `.data`, which no version does."""
    state = torch.arange(1, weight.shape[1] + 1, device=weight.device).sin().to(weight.dtype)
    with torch.autocast(weight.device.type, enabled=False):
        return torch.nn.functional.linear(state, weight)
