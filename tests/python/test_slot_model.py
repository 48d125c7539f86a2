"""Random sequences of slot operations, held against a model made of plain lists."""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import nextok
from harness import assert_close, host, listed
from oracle import BAD_SLOT, CONVENTIONS, EMPTY, Request, Step
from oracle_cuts import Draw, running_value, steered_by

VOCAB, SLOTS = 35, 3
PROBE = np.linspace(-3, 4, VOCAB, dtype=np.float32)
DRAFTS = 3

slots = st.integers(0, SLOTS - 1)
seeds = st.integers(0, 2**64 - 1)
tokens = st.sampled_from([0, 1, 31, 32, 33, 34])
token_lists = st.lists(tokens, max_size=6)
sequences = st.lists(st.lists(tokens, min_size=1, max_size=3), max_size=3)
common = st.fixed_dictionaries(
    {
        "repetition_penalty": st.sampled_from([2, 1, 0.5]),
        "frequency_penalty": st.sampled_from([0.25, 0, -0.5]),
        "penalty_window": st.sampled_from([-1, -1, 0, 1, 2, 3, 5, 9]),
        "convention": st.sampled_from(list(CONVENTIONS)),
    },
    optional={
        "temperature": st.sampled_from([0, 2]),
        "presence_penalty": st.sampled_from([1, -1]),
        "logit_bias": st.dictionaries(tokens, st.sampled_from([-np.inf, -1.0, 3.0]), max_size=3),
        "allowed_tokens": st.lists(tokens, min_size=1),
        "stop_tokens": st.lists(tokens, max_size=3),
        "min_tokens": st.integers(0, 9),
        "seed": seeds,
    },
)
# DRY's penalties are powers of two, which need no rounding.
dry = st.fixed_dictionaries(
    {
        "dry_multiplier": st.sampled_from([0.5, 2]),
        "dry_base": st.sampled_from([2, 1]),
        "dry_allowed_length": st.sampled_from([1, 2]),
    },
    optional={"dry_window": st.sampled_from([0, 2, 5]), "dry_breakers": sequences},
)
bans = st.fixed_dictionaries(
    {}, optional={"no_repeat_ngram_size": st.integers(1, 3), "bad_words": sequences}
)
mirostat = st.fixed_dictionaries(
    {"mirostat_tau": st.sampled_from([2, 3.5]), "mirostat_eta": st.just(0.7)},
    optional={"mirostat_mu": st.just(3.25)},
)
adaptive = st.fixed_dictionaries(
    {"adaptive_target": st.sampled_from([0.1, 0.3]), "adaptive_decay": st.just(0.5)},
    optional={"adaptive_average": st.just(0.25)},
)
off = st.just({})
parameters = st.tuples(common, off | dry, bans, off | mirostat | adaptive).map(
    lambda parts: {name: value for part in parts for name, value in part.items()}
)


@dataclass
class Model(Request):
    """`past` has mirostat's or adaptive-p's value before each token held, since it was set."""

    past: list = field(default_factory=list)

    def set_running(self, value):
        if name := steered_by(self):
            self.params = {**self.params, name: value}

    def extend(self, new_tokens, capacity):
        self.output += new_tokens
        self.dropped = max(self.dropped, self.length - capacity)
        del self.past[: max(0, len(self.past) - (self.length - self.dropped))]

    def add(self, new_tokens, capacity):
        self.past += [running_value(self)] * len(new_tokens)
        self.extend(new_tokens, capacity)

    def decode(self, capacity):
        """Returns the token, or None if there is none, and the status."""
        step = Step(PROBE, self)
        if step.status & EMPTY:
            return None, step.status
        draw = Draw(step.edited, self)
        token = draw.race()[0]
        following = draw.running_value_after(token)
        self.add([token], capacity)
        self.set_running(following)
        return token, step.status

    def rewind(self, count):
        for _ in range(min(count, len(self.output))):
            self.output.pop()
            if self.past:
                self.set_running(self.past.pop())
        self.dropped = min(self.dropped, self.length)


class Slots(RuleBasedStateMachine):
    """The model keeps every token, and counts how many of the oldest the slot has lost."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend
        self.requests = {}

    @initialize(capacity=st.sampled_from([6, 1, 3, 8, 40]), params=parameters, prompt=token_lists)
    def create(self, capacity, params, prompt):
        self.capacity = capacity
        self.sampler = self.backend.sampler(
            VOCAB, SLOTS, capacity, max_logit_bias=3, max_stop_tokens=3
        )
        self.start(0, params, prompt, [])

    def running(self, slot):
        """Maps any slot number to one that is running."""
        return sorted(self.requests)[slot % len(self.requests)]

    @rule(slot=slots, params=parameters, prompt=token_lists, output=token_lists)
    def start(self, slot, params, prompt, output):
        prompt = prompt[: self.capacity]
        output = output[: self.capacity - len(prompt)]
        params = {"seed": slot, **params}
        self.sampler.start(slot, nextok.Params(**params), prompt, output)
        self.requests[slot] = Model(params, prompt, output)

    @rule(slot=slots)
    def stop(self, slot):
        if set(self.requests) != {slot}:
            self.sampler.stop(slot)
            self.requests.pop(slot, None)

    @rule(appends=st.lists(st.booleans(), min_size=SLOTS, max_size=SLOTS))
    def sample(self, appends):
        logits = self.backend.repeat(PROBE, SLOTS)
        out = self.sampler.sample(logits, list(range(SLOTS)), append=appends)
        for slot, drawn in enumerate(zip(listed(out.tokens), listed(out.status), strict=True)):
            if slot not in self.requests:
                assert drawn == (0, BAD_SLOT)
                continue
            request = self.requests[slot] if appends[slot] else deepcopy(self.requests[slot])
            token, status = request.decode(self.capacity)
            if token is None:
                assert drawn[0] == 0 and drawn[1] & EMPTY
            else:
                assert drawn == (token, status)

    @rule(slot=slots, right=st.integers(0, DRAFTS))
    def verify(self, slot, right):
        """The first `right` drafts are what plain decoding gives."""
        slot = self.running(slot)
        request, ahead = self.requests[slot], deepcopy(self.requests[slot])
        drafts = [ahead.decode(self.capacity)[0] or 0 for _ in range(DRAFTS)]
        drafts[right:] = [(token + 1) % VOCAB for token in drafts[right:]]
        expected = []
        for draft in [*drafts, None]:
            token = request.decode(self.capacity)[0]
            expected.append(token or 0)
            if token is None or token != draft or token in request["stop_tokens"]:
                break
        out = self.sampler.verify(self.backend.repeat(PROBE, DRAFTS + 1), [slot], [drafts])
        assert listed(out.tokens) == [expected + [-1] * (DRAFTS + 1 - len(expected))]

    @rule(slot=slots, new_tokens=st.lists(tokens | st.just(-1), min_size=1, max_size=12))
    def append(self, slot, new_tokens):
        slot = self.running(slot)
        self.sampler.append(self.backend.put([slot]), self.backend.put([new_tokens]))
        self.requests[slot].add([token for token in new_tokens if token >= 0], self.capacity)

    @rule(slot=slots, count=st.integers(0, 9))
    def rewind(self, slot, count):
        slot = self.running(slot)
        self.sampler.rewind(self.backend.put([slot]), self.backend.put([count]))
        self.requests[slot].rewind(count)

    @rule(source=slots, offset=st.integers(1, SLOTS - 1), seed=seeds)
    def fork(self, source, offset, seed):
        source = self.running(source)
        destination = (source + offset) % SLOTS
        self.sampler.fork(source, destination, seed=seed)
        self.requests[destination] = deepcopy(self.requests[source])
        self.requests[destination].params["seed"] = seed

    @rule(source=slots, destination=slots)
    def resume(self, source, destination):
        source = self.running(source)
        saved = self.sampler.history(source)
        self.sampler.start(destination, saved.params, saved.prompt, saved.output)
        self.requests[destination] = deepcopy(self.requests[source])
        self.requests[destination].past = []

    @rule(slot=slots, params=parameters)
    def update_params(self, slot, params):
        slot = self.running(slot)
        self.sampler.update(slot, nextok.Params(**params))
        request = self.requests[slot]
        name, value = steered_by(request), running_value(request)
        request.params = {"seed": request["seed"], **params}
        if steered_by(request) == name and name not in params:
            request.set_running(value)
        else:
            request.past = []

    @rule(slot=slots, prompt=token_lists)
    def update_prompt(self, slot, prompt):
        slot, prompt = self.running(slot), prompt[: self.capacity]
        self.sampler.update(slot, prompt=prompt)
        request = self.requests[slot]
        # A slot holds an unbroken tail, so a prompt before lost output is lost with it.
        lost_output = request.dropped - len(request.prompt)
        request.dropped = len(prompt) + lost_output if lost_output > 0 else 0
        request.prompt = prompt
        request.extend([], self.capacity)

    @rule(slot=slots, output=token_lists)
    def update_output(self, slot, output):
        slot, output = self.running(slot), output[: self.capacity]
        self.sampler.update(slot, output=output)
        request = self.requests[slot]
        request.output, request.dropped = [], min(request.dropped, len(request.prompt))
        request.past = []
        request.extend(output, self.capacity)

    @invariant()
    def every_slot_matches_the_model(self):
        logits = self.backend.repeat(PROBE, SLOTS)
        edited = host(self.sampler.process(logits, list(range(SLOTS)), edits_only=True))
        for slot in range(SLOTS):
            if slot not in self.requests:
                assert (edited[slot] == -np.inf).all()
                continue
            request, history = self.requests[slot], self.sampler.history(slot)
            assert history.prompt == request.prompt[request.dropped :]
            assert history.output == request.output[max(0, request.dropped - len(request.prompt)) :]
            assert history.params.seed == request["seed"]
            if name := steered_by(request):
                assert_close(getattr(history.params, name), running_value(request), name)
            assert edited[slot].tolist() == Step(PROBE, request).edited.tolist()


def test_slots_behave_as_plain_lists(backend):
    run_state_machine_as_test(
        lambda: Slots(backend),
        settings=settings(
            max_examples=40,
            stateful_step_count=40,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],  # shrinking a failure takes minutes on each back end
            suppress_health_check=list(HealthCheck),
        ),
    )
