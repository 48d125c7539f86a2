"""Every kind and layout of array is read as it is meant, or refused by name."""

import array
import ctypes
import dataclasses
import weakref

import numpy as np
import pytest

import nextok
from nextok import Params, Result

VOCAB = 40
BEST = [7, 33, 12]


def peaked(dtype=np.float32):
    """Rows whose greedy tokens are BEST."""
    logits = np.zeros((len(BEST), VOCAB), dtype)
    logits[range(len(BEST)), BEST] = 4
    return logits


def greedy(logits, **keywords):
    return nextok.sample(logits, temperature=0, **keywords)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of a GPU
    return pytest.importorskip("jax")


@pytest.fixture
def sampler():
    sampler = nextok.Sampler(VOCAB, slots=3, max_history=16)
    sampler.start_many(range(3), Params(temperature=0))
    return sampler


class OnlyDlpack:
    """An array that offers `__dlpack__` and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDlpack(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class HandMade:
    """A dense float32 array with NULL strides, and any other field of its tensor overridden."""

    NAME = b"dltensor_versioned"

    def __init__(self, array, **overrides):
        self.array = array
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        fields = {"major": 1, "device_type": 1, "code": 2, "bits": 32, "lanes": 1}
        fields |= {"data": array.ctypes.data, "ndim": array.ndim, "shape": shape}
        self.tensor = DLManagedTensorVersioned(**fields | overrides)

    def __dlpack__(self, **keywords):
        signature = (ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        new_capsule = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(ctypes.addressof(self.tensor), self.NAME, None)

    def __dlpack_device__(self):
        return self.tensor.device_type, 0


def read_only(array):
    array.flags.writeable = False
    return array


def with_byte_offset(logits):
    return HandMade(logits, data=logits.ctypes.data - 64, byte_offset=64)


READABLE = {
    "numpy": lambda x: x,
    "float16": lambda x: x.astype(np.float16),
    "read-only": read_only,
    "padded rows": lambda x: np.pad(x, [(0, 0), (3, 2)], constant_values=9)[:, 3:-2],
    "negative row stride": lambda x: x[::-1].copy()[::-1],
    "list": lambda x: x.tolist(),
    "list of ints": lambda x: x.astype(int).tolist(),
    "tuple of rows": tuple,
    "memoryview": memoryview,
    "dlpack": OnlyDlpack,
    "dlpack before 1.0": OldDlpack,
    "dlpack without strides": HandMade,
    "dlpack with a byte offset": with_byte_offset,
    "dlpack in pinned memory": lambda x: HandMade(x, device_type=3),
    "read-only dlpack": lambda x: HandMade(x, flags=1),
}


@pytest.mark.parametrize("kind", READABLE)
def test_logits_that_are_read(kind):
    tokens = greedy(READABLE[kind](peaked())).tokens
    assert type(tokens) is np.ndarray
    assert tokens.tolist() == BEST


def misaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_records(logits):
    records = np.zeros(len(logits), [("row", np.float32, VOCAB), ("tag", np.uint8)])
    records["row"] = logits
    return records["row"]


UNREADABLE = {
    "transposed": (ValueError, np.asfortranarray),
    "reversed columns": (ValueError, lambda x: x[:, ::-1]),
    "misaligned": (ValueError, misaligned),
    "stride of part of an element": (ValueError, in_records),
    "four axes": (ValueError, lambda x: x[None, None]),
    "four nested lists": (ValueError, lambda x: [[x.tolist()]]),
    "ragged lists": (ValueError, lambda x: [[1.0, 2.0], [1.0]]),
    "list beside a number": (ValueError, lambda x: [1.0, [2.0]]),
    "foreign byte order": (TypeError, lambda x: x.astype(x.dtype.newbyteorder())),
    "int8": (TypeError, lambda x: x.astype(np.int8)),
    "complex": (TypeError, lambda x: x.astype(np.complex64)),
    "objects": (TypeError, lambda x: x.astype(object)),
    "text": (TypeError, lambda x: "logits"),
    "dict": (TypeError, lambda x: {0: 1.0}),
    "vector lanes": (TypeError, lambda x: HandMade(x, lanes=4)),
    "another kind of device": (ValueError, lambda x: HandMade(x, device_type=10)),
    "a negative CUDA device": (ValueError, lambda x: HandMade(x, device_type=2, device_id=-1)),
    "DLPack 2": (ValueError, lambda x: HandMade(x, major=2)),
    "no data": (ValueError, lambda x: HandMade(x, data=None)),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_logits_that_are_refused(kind):
    error, make = UNREADABLE[kind]
    with pytest.raises(error, match="logits"):
        greedy(make(peaked()), out=greedy(peaked()))


TOKEN_LISTS = {
    "tuple": tuple,
    "range": lambda ids: range(3, 10, 3),
    "NumPy scalars": lambda ids: list(np.array(ids)),
    "array.array": lambda ids: array.array("i", ids),
    "ctypes": lambda ids: (ctypes.c_int64 * 3)(*ids),
    "uint32": np.uint32,
    "uint64": np.uint64,
    "every other element": lambda ids: np.repeat(ids, 2)[::2],
    "negative stride": lambda ids: np.array(ids[::-1])[::-1],
    "dlpack": lambda ids: OnlyDlpack(np.array(ids)),
}


@pytest.mark.parametrize("kind", TOKEN_LISTS)
def test_token_lists(sampler, kind):
    tokens = TOKEN_LISTS[kind]([3, 6, 9])
    sampler.start(0, prompt=tokens)
    sampler.append(0, tokens)
    assert sampler.history(0).prompt == sampler.history(0).output == [3, 6, 9]


def test_lists_mix_ints_and_reals():
    logits = np.float32([[0, 1]] * 3)
    mixed = nextok.score(logits, 1, temperature=[1, 0.5, 2], logprobs_mode="scaled")
    np.testing.assert_allclose(mixed.logprob, -np.log1p(np.exp([-1, -2, -0.5])), rtol=1e-5)


def test_seeds_in_a_list_may_have_either_sign():
    def draw(seed):
        return nextok.sample(np.zeros((3, 5000), np.float32), seed=seed, positions=0).tokens

    assert (draw([-1, 2**63, 5]) == draw(np.uint64([2**64 - 1, 2**63, 5]))).all()
    assert draw(-1)[0] == draw(2**64 - 1)[0] == draw([-1, 0, 0])[0] != draw(2**63 - 1)[0]


def test_mask_words_in_a_list_may_have_either_sign():
    logits = np.arange(VOCAB, dtype=np.float32)[None].repeat(2, 0)
    assert greedy(logits, mask=[[-(2**31), 0], [2**31, 0]]).tokens.tolist() == [31, 31]
    with pytest.raises(ValueError, match="mask"):
        greedy(logits, mask=[[2**32], [1]])


def test_append_takes_bools_in_a_list(sampler):
    sampler.sample(peaked(), [0, 1, 2], append=[True, False, np.True_])
    assert [sampler.history(slot).output for slot in range(3)] == [[7], [], [12]]


@pytest.mark.parametrize("container", [list, np.array])
def test_a_convention_for_each_row(container):
    logits = np.log(np.float32([[0.35, 0.25, 0.2, 0.05, *[0.03] * 5]] * 2))
    conventions = container(["vllm", "sglang"])
    out = nextok.sample(logits, top_k=4, top_p=0.82, convention=conventions, kept=True)
    assert out.kept_count.tolist() == [3, 4]


def test_an_empty_batch(sampler):
    out = sampler.sample(np.zeros((0, VOCAB), np.float32), [], logprobs=2)
    assert (out.tokens.shape, out.top_logprobs.shape) == ((0,), (0, 2))
    out.raise_for_status()


def test_one_row_and_one_slot(sampler):
    assert sampler.sample(peaked()[1], 2).tokens.tolist() == [33]
    assert sampler.process(peaked()[1], np.int64(2)).shape == (1, VOCAB)


def test_a_device_array_is_asked_for_on_our_stream_and_refused_by_a_cpu_sampler(sampler):
    streams = []

    class OnGpu(HandMade):
        def __dlpack__(self, *, stream, max_version):
            streams.append(stream)
            return super().__dlpack__()

    with pytest.raises(ValueError, match=r"logits.*cuda:0"):
        sampler.sample(OnGpu(peaked(), device_type=2), [0, 1, 2], out=greedy(peaked()))
    assert streams == [1]  # DLPack's name for the default stream


UNWRITABLE = {
    "read-only": read_only,
    "read-only dlpack": lambda x: HandMade(x, flags=1),
    "dlpack that gives a copy": lambda x: HandMade(x, flags=2),
    "list": lambda x: x.tolist(),
    "misaligned": misaligned,
    "one element for all rows": lambda x: np.lib.stride_tricks.as_strided(x, (3,), (0,)),
}


@pytest.mark.parametrize("kind", UNWRITABLE)
def test_outputs_that_are_refused(sampler, kind):
    out = Result(entropy=UNWRITABLE[kind](np.zeros(3, np.float32)))
    with pytest.raises((ValueError, TypeError), match="entropy"):
        sampler.sample(peaked(), [0, 1, 2], out=out)
    assert sampler.history(0).output == []


def test_outputs_may_be_strided_and_wide():
    table = np.full((3, 2), -5, np.int64)
    greedy(peaked(), out=Result(tokens=OnlyDlpack(table[::-1, 1])))
    assert table.tolist() == [[-5, 12], [-5, 33], [-5, 7]]


def test_a_dlpack_tensor_is_released():
    logits = peaked()
    alive = weakref.ref(logits)
    greedy(OnlyDlpack(logits))
    greedy(OldDlpack(logits))
    del logits
    assert alive() is None


def test_numpy_bfloat16():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    assert greedy(peaked(ml_dtypes.bfloat16)).tokens.tolist() == BEST


def arrays_of(result):
    arrays = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return {name: array for name, array in arrays.items() if array is not None}


def assert_like_numpy(logits, kind):
    keywords = {"seed": 3, "positions": 0, "top_k": 5, "logprobs": 2, "entropy": True, "kept": True}
    expected = arrays_of(nextok.sample(peaked(), **keywords))
    actual = arrays_of(nextok.sample(logits, **keywords))
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        assert isinstance(values, kind), name
        assert str(values.dtype).endswith(str(expected[name].dtype)), name
        assert values.tolist() == expected[name].tolist(), name


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch(torch, dtype):
    assert_like_numpy(torch.tensor(peaked()).to(getattr(torch, dtype)), torch.Tensor)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(jax, dtype):
    logits = jax.device_put(peaked(), jax.devices("cpu")[0]).astype(dtype)
    assert_like_numpy(logits, jax.Array)
    with pytest.raises(ValueError, match=r"out\.tokens.*read-only"):
        greedy(logits, out=greedy(logits))


def test_jax_results_do_not_share_memory(jax, sampler):
    logits = jax.device_put(peaked(), jax.devices("cpu")[0])
    results = [sampler.sample(row, 0) for row in logits]
    assert [(out.tokens.item(), out.status.item()) for out in results] == [(t, 0) for t in BEST]
    assert sampler.process(logits, [0, 1, 2]).argmax(axis=1).tolist() == BEST


def test_a_tensor_that_requires_grad_is_read_but_not_written(torch, sampler):
    logits = torch.nn.Parameter(torch.tensor(peaked()))
    assert sampler.sample(logits, torch.arange(3)).tokens.tolist() == BEST
    assert not sampler.process(logits, torch.arange(3)).requires_grad
    with pytest.raises(ValueError, match=r"out.*grad"):
        sampler.process(logits, torch.arange(3), out=logits)


def test_a_tensor_without_the_exchange_api(torch):
    class OldTensor(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    logits = torch.tensor(peaked(), requires_grad=True).as_subclass(OldTensor)
    assert greedy(logits).tokens.tolist() == BEST


@pytest.mark.parametrize("kind", ["transposed", "sparse", "meta", "float8"])
def test_tensors_that_are_refused(torch, kind):
    logits = torch.tensor(peaked())
    refused = {
        "transposed": lambda: logits.T.contiguous().T,
        "sparse": logits.to_sparse,
        "meta": lambda: logits.to("meta"),
        "float8": lambda: logits.to(torch.float8_e4m3fn),
    }[kind]()
    with pytest.raises((ValueError, TypeError), match="logits"):
        greedy(refused)


def test_a_negated_view_is_refused(torch):
    temperature = torch.complex(torch.ones(3), torch.ones(3)).conj().imag
    assert temperature.tolist() == [-1, -1, -1]
    with pytest.raises(ValueError, match="temperature is a negated view"):
        nextok.sample(torch.tensor(peaked()), temperature=temperature)


def test_a_masked_array_is_refused():
    logits = np.ma.masked_greater(peaked(), 0)
    with pytest.raises(TypeError, match="logits is a masked array"):
        greedy(logits)


def test_a_tensor_that_only_wraps_its_elements_is_refused(torch):
    """As a slice of a DTensor does. Its exported address is its offset, which is not NULL."""

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return args[0]

    logits = torch.Tensor._make_wrapper_subclass(
        Wrapper, (3, VOCAB), strides=(VOCAB, 1), storage_offset=VOCAB
    )
    with pytest.raises(TypeError, match=r"logits is a .*Wrapper"):
        greedy(logits)
