"""Times each of nextok.ops' operators beside its original, on the standard workload.

On CUDA: bf16 logits, as the median replay of a graph that goes through the buffers once. On the
CPU: one row of f32 logits on one thread, called from Python, as the mean over the buffers of each
one's fastest pass. An original that cannot run is reported, and the run goes on.
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import rivals_gpu
from nextok import ops
from timing import open_gpu, time_on_cpu, time_on_gpu
from workload import Batch, open_workload

VOCAB = 151936
TOP_K_VOCAB = 129280  # the only one that the FlashInfer-Bench entry takes
GPU_BUFFERS = {1: 64, 32: 32, 256: 8}  # by rows; past the first, they are far beyond L2
CPU_BUFFERS = 16
CPU_SHARES_ALLOWED = (0, 0.001, 0.1, 0.5, 0.9, 0.97, 0.99, 0.999, 1)

XGRAMMAR_CUDA = "apply_token_bitmask_inplace_cuda"
TOKENSPEED = "tokenspeed_kernel.ops.sampling.triton"


class Contest(NamedTuple):
    name: str
    ours: Callable[..., Any]
    originals: dict[str, Callable[[], Callable[..., Any]]]  # each imports its operator
    arguments: list[tuple[Any, ...]]  # for each buffer
    keywords: dict[str, Any] | None = None


def imported(module: str, name: str) -> Callable[[], Callable[..., Any]]:
    return lambda: getattr(importlib.import_module(module), name)


def penalty_contests(batch: Batch, logits: Tensor) -> Iterator[Contest]:
    """Every buffer has its own rows of the tables."""
    counts = batch.counts[1]
    prompt, output = (part.view(logits.shape) > 0 for part in batch.counts)
    repetition, frequency, presence = rivals_gpu.penalty_pools(batch)
    name = "apply_repetition_penalties"
    yield Contest(
        "repetition penalty",
        ops.apply_repetition_penalties,
        {"FlagGems": imported(f"flag_gems.fused.{name}", name)},
        [
            (*tables, repetition[: batch.rows])
            for tables in zip(logits, prompt, output, strict=True)
        ],
    )
    tokens, values = batch.bias
    bias = torch.zeros_like(counts, dtype=torch.bfloat16)
    pool = (counts, bias.scatter_(1, tokens.long(), values.bfloat16()))
    pool += (frequency, presence, repetition)
    yield Contest(
        "penalties and bias",
        ops.apply_penalties_logit_bias_inplace,
        {"TokenSpeed": imported(TOKENSPEED, "apply_penalties_logit_bias_inplace")},
        [(rows, slots, *pool) for rows, slots in zip(logits, batch.slots, strict=True)],
    )
    drawn, ones = batch.given_tokens().int(), torch.ones_like(batch.slots[0])
    yield Contest(
        "count update",
        ops.accumulate_counts_inplace,
        {"TokenSpeed": imported(TOKENSPEED, "accumulate_counts_inplace")},
        [(counts, slots, drawn, ones) for slots in batch.slots],
    )


def gpu_contests(batch: Batch, logits: Tensor, entry: Path | None) -> Iterator[Contest]:
    yield from penalty_contests(batch, logits)
    yield Contest(
        "mask, 50% allowed",
        ops.apply_token_bitmask_inplace,
        {"XGrammar": imported(f"xgrammar.kernels.{XGRAMMAR_CUDA}", XGRAMMAR_CUDA)},
        list(zip(logits, batch.mask, strict=True)),
    )
    probs = batch.logits[..., :TOP_K_VOCAB].softmax(-1, dtype=torch.float32)
    top_k = batch.per_slot("top_k", dtype=torch.int32)[: batch.rows]
    originals = {"FlashInfer": imported("flashinfer.sampling", "top_k_sampling_from_probs")}
    if entry:
        sys.path.append(str(entry.parent))
        run = importlib.import_module(entry.stem).run
        originals["FlashInfer-Bench"] = lambda: lambda probs, top_k, **_: run(probs, top_k)
    yield Contest(
        "top-k from probabilities",
        ops.top_k_sampling_from_probs,
        originals,
        [(rows, top_k) for rows in probs],
        {"seed": 1, "offset": 0},
    )


def cpu_contests(batch: Batch, logits: Tensor) -> Iterator[Contest]:
    for contest in penalty_contests(batch, logits):
        yield contest._replace(originals={})  # those run on GPUs alone
    name = "apply_token_bitmask_inplace"
    for share in CPU_SHARES_ALLOWED:
        allowed = np.random.default_rng(0).random(logits.shape) < share
        masks = np.packbits(allowed, axis=-1, bitorder="little").view(np.int32)
        contest = partial(Contest, f"mask, {100 * share:g}% allowed", getattr(ops, name))
        arrays = list(zip(logits.numpy(), masks, strict=True))
        yield contest({"llguidance.numpy": imported("llguidance.numpy", name)}, arrays)
        tensors = list(zip(logits, torch.from_numpy(masks), strict=True))
        yield contest({"XGrammar": imported("xgrammar", name)}, tensors)


def run(batch: Batch, entry: Path | None) -> None:
    on_gpu = batch.device == "cuda"
    logits, restore = batch.editable_logits()

    def measure(operator: Callable[..., Any], contest: Contest) -> float:
        calls = [partial(operator, *each, **contest.keywords or {}) for each in contest.arguments]
        return (time_on_gpu if on_gpu else time_on_cpu)(calls, restore)

    for contest in gpu_contests(batch, logits, entry) if on_gpu else cpu_contests(batch, logits):
        ours = measure(contest.ours, contest)
        line = f"{contest.name:26}{batch.rows:5}{ours:9.2f}"
        for name, load in contest.originals.items():
            try:
                theirs = measure(load(), contest)
                line += f"{theirs:10.2f}{theirs / ours:7.2f}x {name}"
            except Exception as error:
                line += f"  {name} did not run: {error!r:.200}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the build's bench folder")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--entry", type=Path, help="a FlashInfer-Bench solution: run(probs, top_k)")
    args = parser.parse_args()
    library = open_workload(args.programs.resolve(), None, VOCAB)
    torch.set_num_threads(1)
    on_gpu = args.device == "cuda"
    if on_gpu:
        open_gpu()
    print(f"{'microseconds':26}{'rows':>5}{'nextok':>9}{'original':>10}{'ratio':>8}")
    for rows, buffers in (GPU_BUFFERS if on_gpu else {1: CPU_BUFFERS}).items():
        sizes = {"rows": rows, "vocab": VOCAB, "buffers": buffers, "slots": rows * buffers}
        case = {"case": "standard/full", "call": "sample", **sizes}
        run(Batch(library, case, args.device, "bf16" if on_gpu else "f32"), args.entry)


if __name__ == "__main__":
    main()
