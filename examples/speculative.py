"""Speculative decoding under a grammar: distilgpt2 drafts, GPT-2 scores and nextok verifies.

It runs one request for JSON three ways: plainly; with drafts, which must give the same text; and
with drafts and their probabilities (rejection sampling), which gives the same distribution.
"""

import argparse
from dataclasses import dataclass, field

import llguidance
import llguidance.numpy
import torch

import nextok
from models import Model, advance, default_device

PROMPT = """Capitals of the world:
[{"city": "Paris", "country": "France", "continent": "Europe"}, \
{"city": "Tokyo", "country": "Japan", "continent": "Asia"}]
More capitals of the world:"""
NAME = {"type": "string", "pattern": "^[A-Z][a-z]{2,11}( [A-Z][a-z]{2,11})?$"}
CAPITAL = {
    "type": "object",
    "properties": {
        "city": NAME,
        "country": NAME,
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
    },
    "required": ["city", "country", "continent"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": CAPITAL, "minItems": 3, "maxItems": 3}
TARGET, DRAFTER = 0, 1  # slots


class CachedModel:
    """Gives logits for a sequence, reusing the cache as far as the last sequence agrees with it."""

    def __init__(self, model: Model) -> None:
        self.model, self.cache = model, model.new_cache()
        self.cached: list[int] = []

    def last_logits(self, tokens: list[int], rows: int) -> torch.Tensor:
        keep = min(len(self.cached), len(tokens) - rows)
        while self.cached[:keep] != tokens[:keep]:
            keep -= 1
        if keep < len(self.cached):
            self.cache.crop(keep - len(self.cached))
        self.cached = tokens
        fresh = torch.tensor([tokens[keep:]], device=self.model.network.device)
        return self.model.logits(fresh, self.cache, rows)[0]


@dataclass
class Run:
    output: list[int] = field(default_factory=list)
    passes: int = 0
    drafted: int = 0
    accepted: int = 0


class Speculator:
    def __init__(self, target: Model, drafter: Model, seed: int) -> None:
        self.model, self.device = target, target.network.device
        self.target, self.drafter = CachedModel(target), CachedModel(drafter)
        self.prompt = target.encode(PROMPT)
        self.params = nextok.Params(
            temperature=0.6,
            top_p=0.95,
            repetition_penalty=1.1,
            stop_tokens=target.stop_tokens,
            seed=seed,
        )
        self.sampler = nextok.Sampler(target.vocab_size, 2, 1024, device=self.device.type)

    def mask(self, matcher: llguidance.LLMatcher) -> torch.Tensor:
        words = llguidance.numpy.allocate_token_bitmask(1, self.model.vocab_size)
        llguidance.numpy.fill_next_token_bitmask(matcher, words)
        return torch.from_numpy(words).to(self.device)

    def finished(self, output: list[int]) -> bool:
        return bool(output) and output[-1] in self.params.stop_tokens

    def decode_plainly(self) -> Run:
        run, matcher = Run(), self.model.matcher(SCHEMA)
        self.sampler.start(TARGET, self.params, prompt=self.prompt)
        while not self.finished(run.output):
            logits = self.target.last_logits(self.prompt + run.output, rows=1)
            result = self.sampler.sample(logits, [TARGET], mask=self.mask(matcher))
            result.raise_for_status()
            advance(matcher, result.tokens.tolist())
            run.output += result.tokens.tolist()
            run.passes += 1
        return run

    def draft(
        self, tokens: list[int], matcher: llguidance.LLMatcher, most: int
    ) -> tuple[list[int], torch.Tensor, torch.Tensor]:
        """Drafts, the probabilities they were drawn from, and a mask before and after each."""
        # With the target's seed the drafter sees the target's noise, so the two agree more often.
        # That is safe with rejection sampling too, which has noise of its own.
        self.sampler.fork(TARGET, DRAFTER, seed=self.params.seed)
        matcher = matcher.deep_copy()
        drafts, probs, masks = [], [], [self.mask(matcher)]
        while len(drafts) < most and not self.finished(drafts):
            logits = self.drafter.last_logits(tokens + drafts, rows=1)
            probs.append(self.sampler.process(logits, [DRAFTER], mask=masks[-1]).softmax(dim=-1))
            drafts += self.sampler.sample(logits, [DRAFTER], mask=masks[-1]).tokens.tolist()
            advance(matcher, drafts[-1:])
            masks.append(self.mask(matcher))
        return drafts, torch.cat(probs), torch.cat(masks)

    def speculate(self, most: int, rejection_sampling: bool) -> Run:
        run, matcher = Run(), self.model.matcher(SCHEMA)
        self.sampler.start(TARGET, self.params, prompt=self.prompt)
        while not self.finished(run.output):
            tokens = self.prompt + run.output
            drafts, probs, masks = self.draft(tokens, matcher, most)
            logits = self.target.last_logits(tokens + drafts, rows=len(drafts) + 1)
            # Each row sees the drafts before it in its penalties, and has its own mask.
            # Only the tokens that are emitted join the slot's history.
            result = self.sampler.verify(
                logits[None],
                [TARGET],
                [drafts],
                mask=masks,
                draft_probs=probs[None] if rejection_sampling else None,
            )
            result.raise_for_status()
            emitted = [token for token in result.tokens[0].tolist() if token >= 0]
            advance(matcher, emitted)
            run.output += emitted
            run.passes += 1
            run.drafted += len(drafts)
            run.accepted += int(result.accepted[0])
        return run


def report(title: str, run: Run, model: Model) -> None:
    print(f"\n{title}\n  {model.decode(run.output)}")
    print(f"  {len(run.output)} tokens from {run.passes} passes of the target model")
    if run.drafted:
        rate = run.accepted / run.drafted
        print(f"  acceptance rate {rate:.0%} ({run.accepted} of {run.drafted} drafts)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--draft-model", default="distilbert/distilgpt2")
    parser.add_argument("--drafts", type=int, default=4, help="for each pass (default: 4)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if args.drafts < 1:
        parser.error(f"--drafts is {args.drafts}; it must be at least 1")

    target, drafter = (Model.load(name, args.device) for name in (args.model, args.draft_model))
    if target.tokenizer.get_vocab() != drafter.tokenizer.get_vocab():
        parser.error("--model and --draft-model must have the same vocabulary")
    speculator = Speculator(target, drafter, args.seed)

    plain = speculator.decode_plainly()
    report("Plain decoding", plain, target)
    matched = speculator.speculate(args.drafts, rejection_sampling=False)
    report("With drafts", matched, target)
    if matched.output == plain.output:
        print("  token for token the text of plain decoding")
    else:
        print("  NOT plain decoding's text: the model's logits differ when it scores several rows")
    sampled = speculator.speculate(args.drafts, rejection_sampling=True)
    report("With drafts and their probabilities (same distribution, other noise)", sampled, target)


if __name__ == "__main__":
    main()
