"""From a language model's logits to its next tokens, exactly and in one read of each row."""

from nextok import _native
from nextok._params import Params
from nextok._results import Result, Status, StatusError
from nextok._sampler import History, Sampler
from nextok._stateless import sample, score

__all__ = [
    "History",
    "Params",
    "Result",
    "Sampler",
    "Status",
    "StatusError",
    "backends",
    "sample",
    "score",
]

__version__: str = _native.VERSION


def backends() -> list[str]:
    """The names of the back ends that can run on this machine."""
    names: list[str] = []
    while name := _native.backend_name(len(names)):
        names.append(name)
    return names
