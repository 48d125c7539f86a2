"""Random sequences of slot operations, held against a model made of plain lists."""

from copy import deepcopy

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import nextok
from harness import host, listed
from noise import predict
from oracle import BAD_SLOT, CONVENTIONS, EMPTY, Request, Step

VOCAB, SLOTS = 35, 3
PROBE = np.linspace(-3, 4, VOCAB, dtype=np.float32)

slots = st.integers(0, SLOTS - 1)
seeds = st.integers(0, 2**64 - 1)
tokens = st.sampled_from([0, 1, 31, 32, 33, 34])
token_lists = st.lists(tokens, max_size=6)
parameters = st.fixed_dictionaries(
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

    def extend(self, slot, new_tokens):
        request = self.requests[slot]
        request.output += new_tokens
        request.dropped = max(request.dropped, request.length - self.capacity)

    @rule(slot=slots, params=parameters, prompt=token_lists, output=token_lists)
    def start(self, slot, params, prompt, output):
        prompt = prompt[: self.capacity]
        output = output[: self.capacity - len(prompt)]
        params = {"seed": slot, **params}
        self.sampler.start(slot, nextok.Params(**params), prompt, output)
        self.requests[slot] = Request(params, prompt, output)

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
            step = Step(PROBE, self.requests[slot])
            if step.status & EMPTY:
                assert drawn[0] == 0 and drawn[1] & EMPTY
                continue
            assert drawn == (predict(step), step.status)
            self.extend(slot, [drawn[0]] if appends[slot] else [])

    @rule(slot=slots, new_tokens=st.lists(tokens | st.just(-1), min_size=1, max_size=12))
    def append(self, slot, new_tokens):
        slot = self.running(slot)
        self.sampler.append(self.backend.put([slot]), self.backend.put([new_tokens]))
        self.extend(slot, [token for token in new_tokens if token >= 0])

    @rule(slot=slots, count=st.integers(0, 9))
    def rewind(self, slot, count):
        slot = self.running(slot)
        self.sampler.rewind(self.backend.put([slot]), self.backend.put([count]))
        request = self.requests[slot]
        del request.output[max(0, len(request.output) - count) :]
        request.dropped = min(request.dropped, request.length)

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

    @rule(slot=slots, params=parameters)
    def update_params(self, slot, params):
        slot = self.running(slot)
        self.sampler.update(slot, nextok.Params(**params))
        self.requests[slot].params = {"seed": self.requests[slot]["seed"], **params}

    @rule(slot=slots, prompt=token_lists)
    def update_prompt(self, slot, prompt):
        slot, prompt = self.running(slot), prompt[: self.capacity]
        self.sampler.update(slot, prompt=prompt)
        request = self.requests[slot]
        # A slot holds an unbroken tail, so a prompt before lost output is lost with it.
        lost_output = request.dropped - len(request.prompt)
        request.dropped = len(prompt) + lost_output if lost_output > 0 else 0
        request.prompt = prompt
        self.extend(slot, [])

    @rule(slot=slots, output=token_lists)
    def update_output(self, slot, output):
        slot, output = self.running(slot), output[: self.capacity]
        self.sampler.update(slot, output=output)
        request = self.requests[slot]
        request.output, request.dropped = [], min(request.dropped, len(request.prompt))
        self.extend(slot, output)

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
            assert edited[slot].tolist() == Step(PROBE, request).edited.tolist()


def test_slots_behave_as_plain_lists(backend):
    run_state_machine_as_test(
        lambda: Slots(backend),
        settings=settings(
            max_examples=40,
            stateful_step_count=40,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
