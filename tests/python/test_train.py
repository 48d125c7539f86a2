"""nextok.torch.logprobs: values and gradients against float64 PyTorch, and replays of rollouts."""

import pickle
import warnings

import pytest

import nextok
from harness import assert_same_bits, pack_mask

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from nextok._train import kept, passes  # noqa: E402
from nextok.torch import KeptSets, logprobs  # noqa: E402

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ROUTES = ["logits", "head", "kept logits", "kept head"]
SHAPE = (2, 5)


@pytest.fixture
def on(backend, monkeypatch):
    """The device of each back end in turn, which the passes then use."""
    monkeypatch.setattr(passes, "_execution", lambda: {"backend": backend.name})
    monkeypatch.setattr(passes, "STEP", 32)
    monkeypatch.setattr(passes, "OWN_BYTES", 0)
    torch.manual_seed(0)
    return backend.device


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    torch.manual_seed(0)
    return request.param


def oracle(x, tokens, allowed, weight=None, bias=None, scale=1, softcap=None, temperature=1.0):
    z = x if weight is None else torch.nn.functional.linear(x, weight, bias)
    z = z * scale if softcap is None else softcap * torch.tanh(z * scale / softcap)
    temperature = torch.as_tensor(temperature, device=x.device).double()
    z = z / temperature.reshape(temperature.shape + (1,) * (z.ndim - temperature.ndim))
    every = z.masked_fill(~allowed, -torch.inf).log_softmax(-1)
    chosen = every.gather(-1, tokens.clamp(min=0)[..., None])[..., 0]
    entropy = -(every.exp() * every.masked_fill(~allowed, 0)).sum(-1)
    return chosen.where(tokens >= 0, 0), entropy.where(tokens >= 0, 0)


class Case:
    """Random inputs for one route. Some labels are negative, and some kept sets overflow."""

    def __init__(self, route, device, dtype=F32, vocab=301, width=72, shape=SHAPE, extras=False):
        self.tokens = torch.randint(vocab, shape, device=device)
        self.allowed = torch.ones(*shape, vocab, dtype=torch.bool, device=device)
        self.leaves = {"x": 3 * torch.randn(*shape, vocab, device=device)}
        self.options, self.limits = {}, {}
        if "head" in route:
            self.leaves["x"] = torch.randn(*shape, width, device=device)
            self.leaves["weight"] = 3 * torch.randn(vocab, width, device=device) / width**0.5
        if "head" in route and extras:
            self.leaves["bias"] = torch.randn(vocab, device=device)
        self.leaves = {name: leaf.to(dtype).requires_grad_() for name, leaf in self.leaves.items()}
        if extras:
            temperature = 0.5 + torch.rand(shape[0], device=device)
            self.options = {"scale": 1.5, "softcap": 9.0, "temperature": temperature}
        if extras or "kept" in route:
            share = torch.rand(*shape, 1, device=device) ** 8
            self.allowed = torch.rand(self.allowed.shape, device=device) < share
            self.allowed.scatter_(-1, self.tokens[..., None], True)
            self.limits["mask"] = torch.from_numpy(pack_mask(self.allowed.cpu())).to(device)
        if "kept" in route:
            found, ids = self.allowed.float().topk(min(8, vocab))
            ids = ids.masked_fill(found == 0, -1)
            self.limits["kept_ids"] = ids.masked_fill(self.allowed.sum(-1, keepdim=True) > 8, -2)
        self.tokens.view(-1)[1::4] = -100
        self.upstream = [torch.randn(shape, device=device) for _ in range(2)]

    def __call__(self, function=logprobs):
        return function(
            tokens=self.tokens, entropy=True, **self.leaves, **self.options, **self.limits
        )

    def differentiated(self, outputs, leaves=None):
        leaves = [leaf for leaf in (leaves or self.leaves).values() if leaf.requires_grad]
        return [*outputs, *torch.autograd.grad(list(outputs), leaves, self.upstream)]

    def check(self, actual, rounding):
        """`rounding` is the precision of the least precise type that a gradient passes through."""
        leaves = {
            name: leaf.detach().double().requires_grad_(leaf.requires_grad)
            for name, leaf in self.leaves.items()
        }
        outputs = oracle(tokens=self.tokens, allowed=self.allowed, **leaves, **self.options)
        expected = self.differentiated(outputs, leaves)
        for index, (ours, right) in enumerate(zip(actual, expected, strict=True)):
            error = 1e-5 if index < 2 else max(torch.finfo(rounding).eps, 1e-5)
            floor = error * max(right.abs().max().item(), 1e-3)
            torch.testing.assert_close(ours.double(), right, rtol=error, atol=floor)


def assert_equal(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("route", ROUTES)
def test_values_and_gradients(on, route, dtype, extras):
    case = Case(route, on, dtype, extras=extras)
    case.check(case.differentiated(case()), dtype)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("vocab", "width", "shape"),
    [(1, 1, (3,)), (17_000, 8, (3,)), (17_001, 7, (2, 1, 2)), (40, 2120, (700,))],
)
@pytest.mark.parametrize("route", ROUTES)
def test_sizes(device, route, vocab, width, shape, dtype):
    case = Case(route, device, dtype, vocab, width, shape, extras=vocab % 2 == 1)
    case.check(case.differentiated(case()), dtype)


def test_a_long_tail_counts_beside_a_sure_token(on):
    logits = torch.full((1, 262_144), -17.5, device=on)
    logits[0, 0] = 0
    expected = logits.double().log_softmax(-1)[0, 0].item()
    assert logprobs(logits, [0]).logprob.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("route", ["logits", "kept logits"])
def test_special_logits(on, route):
    inf, nan, low = torch.inf, torch.nan, torch.finfo(F32).min
    rows = [[0, 0, -inf], [0, 0, -inf], [3e38, 3e38, low], [0, nan, 0], [0, inf, 0], [nan] * 3]
    logits = torch.tensor(rows, device=on, requires_grad=True)
    ids = {"kept_ids": [[0, 1, 2]] * len(rows)} if "kept" in route else {}
    out = logprobs(logits, [0, 2, 1, 0, 0, -100], entropy=True, **ids)
    (grad,) = torch.autograd.grad(list(out), logits, [torch.ones(6, device=on)] * 2)
    half = 0.693147
    expected = [
        [-half, -inf, -half, nan, nan, 0],
        [half, half, half, nan, nan, 0],
        [[0.5, -0.5, 0], [-0.5, -0.5, 0], [-0.5, 0.5, 0], [nan] * 3, [nan] * 3, [0] * 3],
    ]
    for ours, right in zip([*out, grad], expected, strict=True):
        torch.testing.assert_close(ours.cpu(), torch.tensor(right), equal_nan=True)


@pytest.mark.parametrize("route", ROUTES)
def test_rows_without_a_label_are_not_read(device, route):
    case = Case(route, device, BF16, extras=True)
    expected = case.differentiated(case())
    case.leaves["x"].data[case.tokens < 0] = torch.nan
    if "kept" in route:
        case.limits["kept_ids"][case.tokens < 0] = 10**6
    assert_equal(case.differentiated(case()), expected)
    case.tokens.fill_(-1)
    assert not any(each.any() for each in case.differentiated(case()))


@pytest.mark.parametrize("route", ROUTES)
def test_no_rows(device, route):
    case = Case(route, device, shape=(0, 3))
    assert not any(each.any() for each in case.differentiated(case()))


def test_only_kept_rows_of_the_head_are_read(device):
    case = Case("kept head", device, vocab=5000, shape=(3,))
    expected = case.differentiated(case())
    case.leaves["weight"].data[~case.allowed.any(0)] = torch.nan
    assert_equal(case.differentiated(case()), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_views(device, route):
    case = Case(route, device, BF16)
    x = case.leaves["x"]
    case.leaves["x"] = torch.nn.functional.pad(x, (1, 2, 0, 1))[:, :-1, 1:-2]
    if "head" in route:
        case.leaves["weight"] = case.leaves["weight"].T.contiguous().T
    case.check(case.differentiated(case()), BF16)


@pytest.mark.parametrize("frozen", [["x"], ["weight"], ["weight", "bias"], ["x", "weight"]])
@pytest.mark.parametrize("route", ["head", "kept head"])
def test_frozen_inputs(on, route, frozen):
    case = Case(route, on, extras=True)
    for name in frozen:
        case.leaves[name].requires_grad_(False)
    case.check(case.differentiated(case()), F32)


@pytest.mark.parametrize("route", ROUTES)
def test_autocast(device, route):
    case = Case(route, device, BF16, extras=True)  # so that a cast loses nothing
    case.leaves = {
        name: leaf.detach().float().requires_grad_() for name, leaf in case.leaves.items()
    }
    with torch.autocast(device, BF16):
        case.check(case.differentiated(case()), BF16)


@pytest.mark.parametrize("route", ROUTES)
def test_checkpoints_and_compilation_change_no_bit(device, route):
    case = Case(route, device, BF16, extras=True)
    expected = case.differentiated(case())
    assert_equal(case.differentiated(checkpoint(case, use_reentrant=False)), expected)
    torch.compiler.reset()
    compiled = torch.compile(logprobs, fullgraph=True, backend="aot_eager")
    assert_equal(case.differentiated(case(compiled)), expected)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_gradients_repeat_when_many_rows_keep_a_token(device, dtype):
    case = Case("kept head", device, dtype, vocab=20, width=256, shape=(4000,), extras=True)
    case.check(case.differentiated(case()), dtype)
    assert_equal(case.differentiated(case()), case.differentiated(case()))


def test_ids_are_a_set_in_any_order(device):
    logits = torch.randn(1, 9, device=device)
    expected = logprobs(logits, [4], kept_ids=[[1, 4, 7]])
    assert torch.equal(logprobs(logits, [4], kept_ids=[[7, -1, 4, 1, 4]])[0], expected.logprob)


# ---- Replaying rollouts -------------------------------------------------------------------------


def roll_out(logits, temperatures, n, head=None, **cuts):
    """Steps over logits or hidden states [batch, length, any], into one reused Result."""
    batch, length, vocab = logits.shape
    vocab = vocab if head is None else head.vocab_size
    sampler = nextok.Sampler(vocab, batch, device=str(logits.device))
    for slot, seed in enumerate(nextok.group_seeds(1, batch)):
        params = nextok.Params(temperature=temperatures[slot], top_p=0.9, seed=seed, **cuts)
        sampler.start(slot, params)
    out, sets, steps = nextok.Result(), KeptSets(), []
    asked = {"logprobs": 0, "logprobs_mode": "processed", "entropy": True, "kept_ids": n}
    for position in range(length):
        sampler.sample(logits[:, position], list(range(batch)), head=head, out=out, **asked)
        sets.append(out)
        steps.append(
            [each.clone() for each in (out.tokens, out.logprob, out.entropy, out.kept_mask)]
        )
    return sets, *(torch.stack(arrays, 1) for arrays in zip(*steps, strict=True))


def test_a_replay_has_the_rollouts_bits(on, monkeypatch):
    monkeypatch.setattr(kept, "_PENDING_BYTES", 3000)
    logits = (4 * torch.randn(4, 7, 3000, device=on)).to(BF16)
    temperatures = [0.0, 0.6, 1.0, 3.0]
    sets, tokens, logprob, entropy, masks = roll_out(logits, temperatures, 4)
    overflowed = (sets.ids[..., 0] == -2).sum().item()
    assert 0 < overflowed < 20
    assert sets.nbytes == 28 * 5 * 4 + overflowed * masks[0, 0].nbytes
    ways = [{"kept_ids": pickle.loads(pickle.dumps(sets))}, {"kept_ids": sets.ids, "mask": masks}]
    for way in ways:
        replay = logprobs(logits, tokens, temperature=temperatures, entropy=True, **way)
        assert_same_bits(replay.logprob, logprob)
        assert_same_bits(replay.entropy, entropy)
    part = logprobs(logits[3, 2:], tokens[3, 2:], temperature=3, kept_ids=sets.to("cpu")[3, 2:])
    assert_same_bits(part.logprob, logprob[3, 2:])
    masked = logprobs(logits, tokens, temperature=temperatures, mask=masks)
    torch.testing.assert_close(masked.logprob, logprob)
    with pytest.raises(ValueError, match=f"marks {overflowed} sets that did not fit"):
        logprobs(logits, tokens, kept_ids=sets.ids)


@pytest.mark.parametrize("top_k", [0, 20])  # only with top-k does the head skip rows
@pytest.mark.parametrize(
    ("dtype", "width", "extras"), [(BF16, 1088, False), (F16, 128, True), (F32, 131, True)]
)
def test_a_replay_has_the_bits_of_a_rollout_through_a_head(on, dtype, width, extras, top_k):
    hidden = torch.randn(3, 4, width, device=on).to(dtype)
    head = {"weight": (4 * torch.randn(600, width, device=on) / width**0.5).to(dtype)}
    if extras:
        head |= {"bias": torch.randn(600, device=on), "scale": 0.7, "softcap": 30.0}
    temperatures = [0.3, 1.0, 2.0]
    rollout = roll_out(hidden, temperatures, 4, nextok.Head(**head), top_k=top_k)
    sets, tokens, logprob, entropy, _ = rollout
    assert 0 < (sets.ids[..., 0] == -2).sum() < 12
    replay = logprobs(hidden, tokens, temperature=temperatures, kept_ids=sets, entropy=True, **head)
    assert_same_bits(replay.logprob, logprob)
    assert_same_bits(replay.entropy, entropy)


def test_a_replay_of_verify():
    logits = torch.randn(1, 6, 9, generator=torch.Generator().manual_seed(0))
    sampler = nextok.Sampler(9)
    sampler.start(0, nextok.Params(top_p=0.7, seed=0))
    asked = {"logprobs": 0, "logprobs_mode": "processed", "kept_ids": 3}
    steps = [sampler.verify(part, [0], [[0, 1]], **asked) for part in logits.split(3, 1)]
    tokens = torch.cat([step.tokens for step in steps], 1)
    expected = torch.cat([step.logprob for step in steps], 1)[tokens >= 0]
    sets = KeptSets(steps)[tokens >= 0]
    replay = logprobs(logits[tokens >= 0], tokens[tokens >= 0], kept_ids=sets)
    assert_same_bits(replay.logprob, expected)


# ---- Mistakes -----------------------------------------------------------------------------------


def sets_of(rows, n):
    return nextok.sample(torch.zeros(rows, 40), kept_ids=n)


MISTAKES = {
    "x is of type torch.float64": {"x": torch.zeros(2, 40).double()},
    "x has shape": {"x": torch.zeros(2, 0)},
    "tokens has shape": {"tokens": [0]},
    "tokens is of type": {"tokens": [0.0, 1.0]},
    "tokens holds 40": {"tokens": [0, 40]},
    "weight has shape": {"weight": torch.zeros(40, 3)},
    "bias is given without weight": {"bias": torch.zeros(40)},
    "bias has shape": {"weight": torch.zeros(5, 40), "bias": torch.zeros(40)},
    "scale is 0": {"scale": 0},
    "softcap is -1": {"softcap": -1},
    "temperature is -1": {"temperature": -1},
    "temperature is nan": {"temperature": [1, torch.nan]},
    "temperature has shape": {"temperature": [1, 1, 1]},
    "temperature requires grad": {"temperature": torch.ones(2, requires_grad=True)},
    "mask is of type torch.bool": {"mask": torch.ones(2, 40, dtype=torch.bool)},
    "must be packed": {"mask": torch.ones(2, 40, dtype=torch.int32)},
    "the steps' kept_mask": {"mask": torch.ones(2, 40, dtype=torch.int32), "kept_ids": [[0], [1]]},
    "kept_ids has shape": {"kept_ids": [0, 1]},
    "kept_ids holds 40": {"kept_ids": [[0], [40]]},
    "kept_ids holds -3": {"kept_ids": [[0], [-3]]},
    "KeptSets are empty": {"kept_ids": KeptSets()},
    "beside KeptSets": {"kept_ids": KeptSets(), "mask": torch.ones(2, 2, dtype=torch.int32)},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        logprobs(**{"x": torch.zeros(2, 40), "tokens": [0, 1], **MISTAKES[message]})


@pytest.mark.parametrize("words", [1, 3, 6])
def test_a_grammars_mask_may_be_narrower_or_wider_than_the_logits(words):
    mask = torch.full((1, words), -1, dtype=torch.int32)
    logprob = logprobs(torch.zeros(1, 70), [0], mask=mask).logprob
    assert (-logprob).exp().item() == pytest.approx(min(32 * words, 70))


def test_kept_sets_refuse_other_steps():
    with pytest.raises(ValueError, match="no kept_ids"):
        KeptSets([sets_of(2, None)])
    with pytest.raises(ValueError, match="3 rows of 4 ids"):
        KeptSets([sets_of(2, 4), sets_of(3, 4)])


@pytest.mark.parametrize("keywords", [{"kept_ids": [[0], [-1]]}, {"mask": [[1], [0]]}])
def test_a_label_with_an_empty_set_fails(device, keywords):
    logits = torch.zeros(2, 9, device=device)
    keywords = {name: torch.tensor(rows, dtype=torch.int32) for name, rows in keywords.items()}
    with pytest.raises(nextok.StatusError, match="row 1: EMPTY"):
        assert logprobs(logits, [0, 1], **keywords).logprob.isnan().tolist() == [False, True]
        logprobs(logits, [0, 1])  # a GPU reports it at the next call


def test_a_bad_token_on_the_gpu_fails(cuda):
    logits = torch.zeros(2, 9, device="cuda", requires_grad=True)
    logprob = logprobs(logits, [0, 9]).logprob
    assert logprob.isnan().tolist() == [False, True]
    with pytest.raises(nextok.StatusError, match="row 1: BAD_INPUT"):
        logprob.sum().backward()


def test_score_warns_that_it_has_no_gradient():
    logits = torch.zeros(2, 9, requires_grad=True)
    for score in [nextok.score, torch.compile(nextok.score, fullgraph=True, backend="aot_eager")]:
        with pytest.warns(UserWarning, match="nextok.torch.logprobs"):
            score(logits, [0, 1])
    with warnings.catch_warnings(action="error"):
        nextok.score(logits.detach(), [0, 1])
        with torch.no_grad():
            nextok.score(logits, [0, 1])
