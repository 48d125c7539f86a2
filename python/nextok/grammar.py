"""Grammar masks from llguidance's matchers. Needs the `llguidance` package.

    masks = GrammarMasks(tokenizer.vocab_size, max_rows=256, device=sampler.device)

    result = sampler.sample(logits, slots, **masks.fill(matchers))
    masks.advance(matchers, result)

`matchers` has an `llguidance.LLMatcher` for each request, or None where there is no grammar.
"""

import importlib
from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

import numpy as np

from nextok._frameworks import Array
from nextok._params import as_tuple
from nextok._results import Result, Status
from nextok._sampler import _cuda_ordinal
from nextok.ops import get_bitmask_shape

__all__ = ["GrammarMasks", "MaskArguments", "MatcherError"]

Matchers: TypeAlias = Sequence[Any]


class MaskArguments(TypedDict):
    """The keywords for `sample`, `process` or `verify`."""

    mask: Array
    mask_rows: Array


class MatcherError(RuntimeError):
    """Some matchers have failed for good. `rows` maps each one's index to llguidance's message."""

    def __init__(self, rows: dict[int, str]) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        # A message goes on with the parser's state and the whole grammar.
        summaries = {row: message.partition("\n")[0] for row, message in self.rows.items()}
        return "; ".join(f"matcher {row} failed: {text}" for row, text in summaries.items())


class _HostBuffers:
    """The mask and its index, where the sampler reads them as they are filled."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.mask = np.zeros(shape, np.int32)
        self.mask_rows = np.zeros(shape[0], np.int32)

    def wait(self) -> None:
        """Returns once the buffers may be written."""

    def send(self, masks: int, rows: int) -> MaskArguments:
        return {"mask": self.mask, "mask_rows": self.mask_rows[:rows]}


class _CudaBuffers(_HostBuffers):
    """Pinned buffers with twins on the GPU, whose addresses never change."""

    def __init__(self, shape: tuple[int, int], ordinal: int) -> None:
        self._torch = torch = importlib.import_module("torch")
        self._ordinal = ordinal
        self._pinned = [
            torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=True)
            for size in (shape, shape[:1])
        ]
        self._twins = [array.to(f"cuda:{ordinal}") for array in self._pinned]
        self._sent = torch.cuda.Event()
        self.mask, self.mask_rows = (array.numpy() for array in self._pinned)

    def wait(self) -> None:
        self._sent.synchronize()

    def send(self, masks: int, rows: int) -> MaskArguments:
        mask, mask_rows = self._twins
        mask[:masks].copy_(self._pinned[0][:masks], non_blocking=True)
        mask_rows[:rows].copy_(self._pinned[1][:rows], non_blocking=True)
        self._sent.record(self._torch.cuda.current_stream(self._ordinal))
        return {"mask": mask, "mask_rows": mask_rows[:rows]}


class GrammarMasks:
    """Fills a batch's masks in parallel, and advances its matchers by the tokens that were drawn.

    Args:
        vocab_size: That of the matchers' `LLTokenizer`. The logits may be wider.
        max_rows: The most rows of logits in a step; a request with K drafts has K + 1.
        device: The sampler's. A GPU needs PyTorch, and masks are copied on its current stream.
        threads: For llguidance's executor; by default it chooses.
    """

    def __init__(
        self, vocab_size: int, max_rows: int, device: object = "cpu", *, threads: int | None = None
    ) -> None:
        self._llguidance = importlib.import_module("llguidance.numpy")
        self._executor = importlib.import_module("llguidance").LLExecutor(threads)
        shape = get_bitmask_shape(max_rows, vocab_size)
        ordinal = _cuda_ordinal(device)
        self._buffers = _HostBuffers(shape) if ordinal is None else _CudaBuffers(shape, ordinal)
        self._vocab_size = vocab_size
        # The last batch's matchers that have been seen to roll back, by id.
        self._reversible: dict[int, Any] = {}

    def fill(
        self, matchers: Matchers, drafts: Array = None, *, ragged: bool = False
    ) -> MaskArguments:
        """Computes the masks for the next step, without advancing the matchers.

        The arrays are views of the same buffers at every call. Raises `MatcherError` if a matcher
        has failed; the others are unharmed, and can be passed again without it.

        Args:
            drafts: A chain of draft tokens for each request, for `verify`; -1 ends a chain.
            ragged: A request has a row for each of its own drafts and one more, as with
                `draft_ends`. By default all have as many rows as the longest.
        """
        chains = self._chains(drafts, len(matchers))
        heights = [len(chain) + 1 for chain in chains]
        if not ragged:
            heights = [max(heights, default=1)] * len(heights)
        buffers, rows = self._buffers, sum(heights)
        if rows > len(buffers.mask):
            raise ValueError(f"the step has {rows} rows; max_rows is {len(buffers.mask)}")
        _check_matchers(matchers)
        # Masks are packed, so that rows without a grammar cost no copy.
        jobs, masks = {}, 0
        for request, matcher in enumerate(matchers):
            if matcher is not None:
                jobs[request] = (matcher, masks, _before_padding(chains[request]))
                masks += len(jobs[request][2]) + 1
        buffers.wait()
        self._compute(list(jobs.values()))
        _raise_for_failures(matchers)
        mask_rows: list[int] = []
        for request, height in enumerate(heights):
            own = self._computed(*jobs[request][1:]) if request in jobs else [-1]
            mask_rows += own + own[-1:] * (height - len(own))
        buffers.mask_rows[:rows] = mask_rows
        return buffers.send(masks, rows)

    def advance(self, matchers: Matchers, drawn: Result | Array) -> None:
        """Feeds each matcher its row's new tokens. On CUDA this waits for them.

        `drawn` is the result of `sample` or `verify`, whose failed rows' fallback tokens are left
        out, or else tokens: [requests] or [requests, n], padded with -1. If some matchers reject
        their tokens, the others advance and then `MatcherError` is raised.
        """
        _check_matchers(matchers)
        rows = _token_rows(drawn.tokens if isinstance(drawn, Result) else drawn, "drawn")
        if len(rows) != len(matchers):
            raise ValueError(f"drawn has {len(rows)} rows; there are {len(matchers)} matchers")
        rows = [_before_padding(row) for row in rows]
        if isinstance(drawn, Result):
            for row, status in zip(rows, drawn.status.tolist(), strict=True):
                if status >= Status.EMPTY:
                    del row[-1:]
        for place in range(max(map(len, rows), default=0)):
            if pairs := [
                (matcher, row[place])
                for matcher, row in zip(matchers, rows, strict=True)
                if matcher is not None and place < len(row)
            ]:
                self._llguidance.consume_token_par(self._executor, pairs)
        _raise_for_failures(matchers)

    def _chains(self, drafts: Array, requests: int) -> list[list[int]]:
        chains = [[]] * requests if drafts is None else _token_rows(drafts, "drafts")
        if len(chains) != requests:
            raise ValueError(f"drafts has {len(chains)} rows; there are {requests} matchers")
        return chains

    def _compute(self, jobs: list[tuple[Any, int, list[int]]]) -> None:
        mask = self._buffers.mask
        self._reversible = {id(m): m for m, _, _ in jobs if id(m) in self._reversible}
        plain, drafted, copied = [], [], []
        for matcher, first, chain in jobs:
            mask[first + 1 : first + 1 + len(chain)] = 0
            # A draft that the tokenizer lacks is merely illegal, but would fail the matcher.
            known = _before_padding([t if t < self._vocab_size else -1 for t in chain])
            if known and id(matcher) in self._reversible:
                drafted.append((matcher, first, known))
            else:
                plain.append((matcher, first))
                copied += [(matcher, first, known)] if known else []
        try:
            if plain:
                self._llguidance.fill_next_token_bitmask_par(self._executor, plain, mask)
            if drafted:
                self._llguidance.fill_next_token_bitmask_par_with_draft_tokens(
                    self._executor, drafted, mask
                )
        except ValueError as error:
            raise ValueError(
                f"vocab_size is {self._vocab_size}; it must be that of the matchers' tokenizer "
                f"(llguidance: {error})"
            ) from error
        for job in copied:
            self._compute_on_a_copy(*job)

    def _compute_on_a_copy(self, matcher: Any, first: int, chain: list[int]) -> None:
        """Fills the rows after `first`, and learns whether the matcher can roll back.

        llguidance's own call consumes the drafts and rolls back, which fails a matcher for good if
        its grammar has `stop=` or `max_tokens=`. A copy's cost grows with the text so far.
        """
        copy = matcher.deep_copy()
        for row, token in enumerate(chain, first + 1):
            if not copy.try_consume_tokens([token]):
                break
            self._llguidance.fill_next_token_bitmask(copy, self._buffers.mask, row)
        if copy.rollback(1):
            self._reversible[id(matcher)] = matcher

    def _computed(self, first: int, chain: list[int]) -> list[int]:
        """The rows of the mask that llguidance filled for a chain.

        It stops at an illegal draft, after which no row is used, and at the end of the grammar,
        whose mask holds for all later rows. So the last of these stands in for the rest.
        """
        last = first + len(chain)
        while last > first and not self._buffers.mask[last].any():
            last -= 1
        return list(range(first, last + 1))


def _token_rows(tokens: Array, name: str) -> list[list[int]]:
    rows = as_tuple(tokens, name, "an array or a list with a row for each matcher")
    return [
        [int(row)] if isinstance(row, int | np.integer) else list(as_tuple(row, name, "token ids"))
        for row in rows
    ]


def _before_padding(tokens: list[int]) -> list[int]:
    return tokens[: next((i for i, token in enumerate(tokens) if token < 0), len(tokens))]


def _check_matchers(matchers: Matchers) -> None:
    seen: dict[int, int] = {}
    for row, matcher in enumerate(matchers):
        if matcher is None:
            continue
        if not hasattr(matcher, "is_error"):
            raise TypeError(f"matchers[{row}] is {matcher!r}; it must be an LLMatcher or None")
        if (earlier := seen.setdefault(id(matcher), row)) != row:
            raise ValueError(
                f"matchers[{row}] is matchers[{earlier}] again; each row needs its own deep_copy()"
            )


def _raise_for_failures(matchers: Matchers) -> None:
    if failed := {
        row: matcher.get_error()
        for row, matcher in enumerate(matchers)
        if matcher is not None and matcher.is_error()
    }:
        raise MatcherError(failed)
