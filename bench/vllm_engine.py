"""Tokens a second of a whole vLLM engine, with nextok and with vLLM's own samplers.

Each sampler has an engine of its own, and the engines take turns on one GPU. The model has the
shape of a Qwen3 or a Gemma 3, and random weights. With --head, nextok's engine is timed both with
its bounded head and with vLLM's matmul. A small model mostly waits for its host, whose speed can
vary a lot, so --hide-host gives the rate that the GPU alone would allow.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import random_model

PROMPT_LENGTH = 4
PAUSED_STEPS = 16
# About 5 ms, and 0.1 ms more for each request. That is longer than the host takes for a step.
PAUSE_CYCLES, PAUSE_CYCLES_PER_REQUEST = 10_000_000, 200_000
BLOCK_SIZE = 64  # of vLLM's cache, which keeps one block empty

SAMPLERS = {
    "triton": {"NEXTOK_VLLM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"},
    "flashinfer": {"NEXTOK_VLLM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "1"},
    "nextok": {"NEXTOK_VLLM": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"},
}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that all of a run's requests arrive together
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}}
SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON)},
}
CUTS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # as Qwen3's authors advise
CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1},
    "top-p": {"temperature": 0.6, "top_p": 0.9},
    "top-k": CUTS,
    "penalties": CUTS | {"presence_penalty": 1.5, "repetition_penalty": 1.05},
    "logprobs": CUTS | {"logprobs": 5},
    "schema": CUTS | {"structured_outputs": {"json": SCHEMA}},
}


def randomise_weights(model: Any) -> None:
    """vLLM's dummy weights give flat logits. These give a standard deviation of 6.4."""
    import torch

    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.fill_(0 if "Gemma" in type(model).__name__ else 1)  # whose norms add 1
        else:
            weight.data.normal_(0, 6.4 / weight.shape[1] ** 0.5 if "lm_head" in name else 0.02)


class WorkerExtension:
    """Methods that vLLM adds to its worker."""

    def use_head(self: Any, is_used: bool) -> None:
        from nextok.integrations._head_limits import MOST_ROWS

        if heads := getattr(self, "nextok_heads", None):
            heads.most_rows = MOST_ROWS[self.device.type] if is_used else 0

    def begin_pauses(self: Any, cycles: int) -> None:
        """Makes the GPU pause before each step, so that it never waits for the host within one."""
        import torch

        runner = self.model_runner
        self.unpaused, self.pauses = runner.execute_model, []

        def paused(*args: Any, **keywords: Any) -> Any:
            begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            begin.record()
            torch.cuda._sleep(cycles)
            end.record()
            self.pauses.append((begin, end))
            return self.unpaused(*args, **keywords)

        runner.execute_model = paused

    def end_pauses(self: Any) -> float:
        """Gives the median of the seconds between one pause and the next."""
        import torch

        self.model_runner.execute_model = self.unpaused
        torch.cuda.synchronize()
        steps = itertools.pairwise(self.pauses)
        return statistics.median(end.elapsed_time(begin) for (_, end), (begin, _) in steps) / 1e3

    def memory_held(self: Any) -> int:
        import torch

        sampler, heads = (getattr(self, f"nextok_{name}", None) for name in ("sampler", "heads"))
        own = [sampler, *(heads.made.values() if heads else ())]
        return torch.cuda.memory_allocated() + sum(part.memory_size for part in own if part)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The cache just holds the largest batch, so that several engines fit on the GPU."""
    shape, length = random_model.SHAPES[args.shape], PROMPT_LENGTH + args.tokens + 32
    length += -length % BLOCK_SIZE
    token_bytes = 4 * shape.layers * shape.kv_heads * shape.head_size
    options = {
        "load_format": "dummy",
        "max_model_len": length,
        "max_num_seqs": max(args.requests),
        "kv_cache_memory_bytes": (max(args.requests) * length + BLOCK_SIZE) * token_bytes,
        "gpu_memory_utilization": 0.02,
        "worker_extension_cls": "vllm_engine.WorkerExtension",
    }
    if args.ngram:
        options["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": args.ngram,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 3,
        }
    return options | args.engine_options


def serve(pipe: Connection, sampler: str, model: str, args: argparse.Namespace) -> None:
    """An engine's process. Answers a run with its rate, and None with its bytes."""
    os.environ.update(ENVIRONMENT | SAMPLERS[sampler])
    os.environ["NEXTOK_VLLM_HEAD"] = str(int(args.head and sampler == "nextok"))
    from vllm import LLM

    llm = LLM(model, **engine_options(args))
    try:
        prepare(llm, args)
        pipe.send("ready")
        for route, case, requests, hides_host in iter(pipe.recv, None):
            llm.collective_rpc("use_head", args=(route == "head",))
            if hides_host:
                pipe.send(tokens_a_second_of_gpu(llm, case, requests))
            else:
                pipe.send(tokens_a_second(llm, case, requests, args.tokens))
        pipe.send(llm.collective_rpc("memory_held")[0])
    finally:
        llm.llm_engine.engine_core.shutdown()


def prepare(llm: Any, args: argparse.Namespace) -> None:
    llm.apply_model(randomise_weights)
    # Or the engine spins for a random while, as the thread that fetches a grammar waits its turn.
    grammars = llm.llm_engine.engine_core.engine_core.structured_output_manager
    grammars._use_async_grammar_compilation = False
    for case, requests in itertools.product(args.cases, args.requests):
        tokens_a_second(llm, case, requests, 8)  # compiles kernels and grammars


def tokens_a_second(llm: Any, case: str, requests: int, tokens: int) -> float:
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    keywords = dict(CASES[case], max_tokens=tokens, ignore_eos=True, detokenize=False)
    if grammar := keywords.get("structured_outputs"):
        keywords["structured_outputs"] = StructuredOutputsParams(**grammar)
    prompts = [{"prompt_token_ids": [300 + i, 10, 11, 12]} for i in range(requests)]
    gc.collect()
    start = time.perf_counter()
    outputs = llm.generate(prompts, SamplingParams(**keywords), use_tqdm=False)
    seconds = time.perf_counter() - start
    assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)
    return requests * tokens / seconds


def tokens_a_second_of_gpu(llm: Any, case: str, requests: int) -> float:
    """The rate that a fast enough host would get."""
    llm.collective_rpc("begin_pauses", args=(PAUSE_CYCLES + PAUSE_CYCLES_PER_REQUEST * requests,))
    tokens_a_second(llm, case, requests, PAUSED_STEPS)
    return requests / llm.collective_rpc("end_pauses")[0]


@contextlib.contextmanager
def engines(args: argparse.Namespace) -> Iterator[dict[str, Connection]]:
    """Starts them side by side. One that fails to start is reported, and left out."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    vocab_size = random_model.SHAPES[args.shape].vocab_size
    with tempfile.TemporaryDirectory() as model, contextlib.ExitStack() as stack:
        random_model.write_config(Path(model), args.shape, vocab_size, "bfloat16")
        random_model.write_tokenizer(Path(model), vocab_size)
        for sampler in args.samplers:
            pipes[sampler], far_end = context.Pipe()
            process = context.Process(target=serve, args=(far_end, sampler, model, args))
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(pipes[sampler].close)
        for sampler in args.samplers:
            try:
                pipes[sampler].recv()
            except EOFError:
                print(f"The engine with {sampler} did not start", flush=True)
                del pipes[sampler]
        yield pipes


def ask(pipe: Connection, question: object) -> Any:
    pipe.send(question)
    return pipe.recv()


def measure(pipes: dict[str, Connection], requests: int, args: argparse.Namespace) -> dict:
    """Each case's and sampler's rates. Every round runs them all, so that drift favours none."""
    routes = pipes | {"head": pipes["nextok"]} if args.head else pipes
    rates: dict = {case: {route: [] for route in routes} for case in args.cases}
    for _ in range(args.rounds):
        for case in args.cases:
            for route, pipe in routes.items():
                rates[case][route].append(ask(pipe, (route, case, requests, args.hide_host)))
    return rates


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    """Of runs in the same round, since a host's speed drifts by more than samplers differ."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def report(requests: int, rates: dict) -> None:
    for case, samplers in rates.items():
        line, ours = f"{case:12} {requests:4} requests", samplers.get("nextok")
        for sampler, runs in samplers.items():
            line += f"  {sampler} {statistics.median(runs):7.0f}"
            if sampler == "head":
                line += f" ({median_ratio(runs, ours):.3f}x nextok)"
            elif ours and sampler != "nextok":
                line += f" (nextok {median_ratio(ours, runs):.3f}x)"
        if ours and "greedy" in rates:
            line += f"  nextok is {median_ratio(ours, rates['greedy']['nextok']):.3f} of its greedy"
        print(line, flush=True)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=random_model.SHAPES, default="0.6B")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--tokens", type=int, default=128, help="for each request")
    parser.add_argument("--rounds", type=int, default=5, help="of which the median is shown")
    parser.add_argument("--head", action="store_true", help="also time NEXTOK_VLLM_HEAD=1")
    either = parser.add_mutually_exclusive_group()  # the first counts one token a step
    either.add_argument("--hide-host", action="store_true", help="count only the GPU's time")
    either.add_argument("--ngram", type=int, default=0, help="speculate with so many drafts")
    parser.add_argument("--engine-options", type=json.loads, default={}, help="JSON for vllm.LLM")
    parser.add_argument("--json", type=Path, help="where to write every run's rate")
    return parser


def main() -> None:
    args = argument_parser().parse_args()
    results: dict[object, Any] = {}
    with engines(args) as pipes:
        for requests in args.requests:
            results[requests] = measure(pipes, requests, args)
            report(requests, results[requests])
        results["bytes"] = {sampler: ask(pipe, None) for sampler, pipe in pipes.items()}
    for sampler, size in results["bytes"].items():
        print(f"{sampler} holds {size / 2**20:.1f} MiB with its weights and cache", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
