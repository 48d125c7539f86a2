"""Checks a call of `logprobs`, and flattens it for the operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from nextok._frameworks import Array
from nextok._train import operators
from nextok._train.kept import KeptSets
from nextok._train.passes import Inputs

_REALS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int32, torch.int64)


class Logprobs(NamedTuple):
    """Float32 tensors of the tokens' shape, through which gradients flow."""

    logprob: Tensor
    entropy: Tensor | None  # in nats; None unless it was asked for


def _check(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int | str, ...]
) -> None:
    """A length that is given by name may be any but 0."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        kind = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name} is of type {kind}; it must be a tensor of one of {dtypes}")
    if tensor.ndim != len(shape) or not all(
        length > 0 if isinstance(wanted, str) else length == wanted
        for length, wanted in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{wanted}]")


def _check_head(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    if weight is not None:
        _check("weight", weight, _REALS, ("vocab", x.shape[-1]))
    if bias is not None:
        if weight is None:
            raise ValueError("bias is given without weight; add it to the logits instead")
        _check("bias", bias, _REALS, (weight.shape[0],))
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be with x, on {x.device}")


def _flat_mask(mask: Array, tokens: Tensor) -> Tensor:
    words: Tensor = torch.as_tensor(mask, device=tokens.device)
    _check("mask", words, (torch.int32, torch.uint32), (*tokens.shape, "words"))
    return words.view(torch.int32).reshape(-1, words.shape[-1])


def _flat_temperatures(temperature: Array, tokens: Tensor) -> Tensor:
    values: Tensor = torch.as_tensor(temperature, dtype=torch.float32, device=tokens.device)
    if values.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature requires grad, but gets none; detach it")
    if values.shape != tokens.shape[: values.ndim]:
        raise ValueError(
            f"temperature has shape {list(values.shape)}; it must be one number, or have the "
            f"first axes of the tokens' {list(tokens.shape)}"
        )
    padded = values.reshape(values.shape + (1,) * (tokens.ndim - values.ndim))
    return padded.expand(tokens.shape).flatten().clone()


def _entries(
    kept_ids: KeptSets | Array, masks: Tensor | None, tokens: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    mask_rows = None
    if isinstance(kept_ids, KeptSets):
        if masks is not None:
            raise ValueError("mask is given beside KeptSets, which have their own masks")
        kept_ids, masks, mask_rows = (array.to(tokens.device) for array in kept_ids._whole())
        mask_rows = mask_rows.flatten()
    elif masks is not None and masks.shape[-1] > (words := (vocab_size + 31) // 32):
        raise ValueError(
            f"mask has {masks.shape[-1]} columns for {vocab_size} tokens; beside kept_ids it must "
            f"be the steps' kept_mask, of at most {words} words"
        )
    ids = torch.as_tensor(kept_ids, device=tokens.device)
    _check("kept_ids", ids, _INTEGERS, (*tokens.shape, "n"))
    entries: tuple[Tensor, Tensor, Tensor] = operators.kept_entries(
        tokens.flatten(), ids.reshape(-1, ids.shape[-1]), masks, mask_rows, vocab_size
    )
    return entries


def _matmul_dtype(x: Tensor, weight: Tensor | None) -> torch.dtype:
    """Only on CUDA can PyTorch multiply 16-bit matrices into float32."""
    if weight is None or not x.is_cuda:
        return torch.float32
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return torch.promote_types(x.dtype, weight.dtype)


def logprobs(
    x: Tensor,
    tokens: Array,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Array = 1.0,
    mask: Array = None,
    kept_ids: KeptSets | Array = None,
    entropy: bool = False,
) -> Logprobs:
    """The log-probability of each token, with gradients for `x`, `weight` and `bias`.

    The softmax is over softcap((x @ weight.T + bias) * scale) / temperature, in float32.

    Args:
        x: Logits [..., vocab] or, with `weight`, hidden states [..., width].
        tokens: [...] A negative one gives 0 and no gradient.
        weight: [vocab, width] The LM head.
        bias: [vocab] The head's.
        scale: Multiplies the logits.
        softcap: Takes each scaled logit z to softcap * tanh(z / softcap).
        temperature: One value, one a sequence or one a token. 0, for greedy, stands for 1.
        mask: [..., words] Limits the softmax, as a grammar's mask or a step's `kept_mask` does.
            Beside `kept_ids`, it is read only where those overflowed.
        kept_ids: `KeptSets`, or [..., n] ids padded with -1. The softmax is over these alone, and
            no other row of the head is read.
        entropy: Also give the softmax's entropy.
    """
    _check("x", x, _REALS, (*getattr(x, "shape", ())[:-1], "width"))
    _check_head(x, weight, bias)
    labels = torch.as_tensor(tokens, device=x.device)
    _check("tokens", labels, _INTEGERS, tuple(x.shape[:-1]))
    labels = labels.to(torch.int64, copy=True)  # autograd cannot save a rollout's inference tensor
    vocab_size = x.shape[-1] if weight is None else weight.shape[0]
    masks = None if mask is None else _flat_mask(mask, labels)
    rows = ids = ends = None
    if kept_ids is not None:
        rows, ids, ends = _entries(kept_ids, masks, labels, vocab_size)
    is_number = isinstance(temperature, (int, float))
    if weight is not None:
        flat = x.reshape(-1, x.shape[-1])
    else:  # two leading axes stay apart, so that logits[:, :-1] is not copied
        flat = x.flatten(0, -3) if x.ndim > 2 else x.reshape(1, -1, vocab_size)
    inputs = Inputs(
        x=flat,
        weight=weight,
        bias=bias,
        tokens=labels.flatten(),
        temperatures=None if is_number else _flat_temperatures(temperature, labels),
        mask=masks if kept_ids is None else None,
        entry_rows=rows,
        entry_ids=ids,
        entry_ends=ends,
        temperature=float(temperature) if is_number else 1.0,
        scale=scale,
        softcap=0.0 if softcap is None else softcap,
        matmul_dtype=_matmul_dtype(x, weight),
    )
    logprob, entropies, _ = operators.logprobs(*inputs)
    return Logprobs(logprob.view(labels.shape), entropies.view(labels.shape) if entropy else None)
