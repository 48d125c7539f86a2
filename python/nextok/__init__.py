"""From a language model's logits to its next tokens, exactly and in one read of each row."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from nextok import _native
from nextok._explain import Explanation
from nextok._params import Params
from nextok._results import Result, Status, StatusError
from nextok._sampler import History, Sampler
from nextok._stateless import sample, score

if TYPE_CHECKING:
    from nextok import transformers as transformers

__all__ = [
    "Explanation",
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


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> ModuleType:
        """Loads `nextok.transformers`, and PyTorch with it, only when it is used."""
        if name == "transformers":
            return importlib.import_module("nextok.transformers")
        raise AttributeError(f"module 'nextok' has no attribute {name!r}")
