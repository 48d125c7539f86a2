"""Samples on a mesh of processes, and checks the results against an unsharded sampler's.

The mesh's "tp" axis splits the vocabulary. Each group along it has a batch of its own.

    make test-torchrun
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import nextok
import nextok.ops
from nextok import Params

VOCAB = 5003
PADDED_VOCAB = 5010  # the model's last layer is wider than the vocabulary
STEPS = 8
REQUESTS = [
    Params(temperature=0.7, top_k=50, top_p=0.9, repetition_penalty=1.3),
    Params(top_p=0.95, frequency_penalty=0.5, logit_bias={7: 4.0, 4000: 4.0}),
    Params(top_k=1000, top_p=0.8),
    Params(temperature=0),
]


def own_columns(axis: DeviceMesh) -> tuple[int, int]:
    rank, ranks = axis.get_local_rank(), axis.size()
    return PADDED_VOCAB * rank // ranks, PADDED_VOCAB * (rank + 1) // ranks


def model(*shape: int) -> torch.Tensor:
    """Whole rows, for the check. A real model computes only its rank's columns."""
    return (3 * torch.randn(*shape, PADDED_VOCAB)).bfloat16()


def generate(axis: DeviceMesh, rows: int) -> list[int]:
    start, stop = own_columns(axis)
    slots = list(range(rows))
    sampler = nextok.Sampler(VOCAB, rows, shard=(start, stop), group=axis, threads=1)
    unsharded = nextok.Sampler(VOCAB, rows, threads=1)
    for slot in slots:
        sampler.start(slot, REQUESTS[slot], prompt=[1, 2, 4000])  # the ranks agree on a seed
        request = sampler.history(slot)
        unsharded.start(slot, request.params, request.prompt)

    for _ in range(STEPS):
        logits = model(rows)
        mask = torch.randint(-(2**31), 2**31, (rows, (VOCAB + 31) // 32), dtype=torch.int32)
        # The rank's own logits, with the whole mask. Every rank gets the same global token ids.
        out = sampler.sample(logits[:, start:stop], slots, mask, logprobs=3)
        out.raise_for_status()
        expected = unsharded.sample(logits, slots, mask, logprobs=3)
        assert torch.equal(out.tokens, expected.tokens)
        assert torch.equal(out.top_tokens, expected.top_tokens)
        torch.testing.assert_close(out.logprob, expected.logprob, rtol=1e-5, atol=1e-5)

    logits = model(rows, 3)
    drafts = logits[:, :2, :VOCAB].argmax(-1)
    out = sampler.verify(logits[..., start:stop], slots, drafts)
    assert torch.equal(out.tokens, unsharded.verify(logits, slots, drafts).tokens)

    history = sampler.history(0)
    histories = [None] * axis.size()
    dist.all_gather_object(histories, (history.params.seed, history.output), axis.get_group())
    assert histories == [(history.params.seed, history.output)] * axis.size()
    return history.output


def penalise(axis: DeviceMesh, rows: int) -> None:
    start, stop = own_columns(axis)
    logits = model(rows)
    own = logits[:, start:stop].clone()
    history = torch.randint(VOCAB, (rows, 200))
    for penalties, values in [
        (nextok.ops.Penalties(VOCAB, rows, shard=(start, stop), group=axis), own),
        (nextok.ops.Penalties(VOCAB, rows), logits),
    ]:
        penalties.reset_params(presence=[0.5], frequency=[0.25], repetition=[1.5])
        penalties.reset_prompt_tokens(history[:, :100])
        penalties.update_output_tokens(history[:, 100:])
        penalties.apply(values)
    assert torch.equal(own, logits[:, start:stop])


def main() -> None:
    dist.init_process_group("gloo")
    shape = (2, int(os.environ["WORLD_SIZE"]) // 2)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    batch = mesh.get_local_rank("dp")
    torch.manual_seed(batch)  # the same data within a group
    rows = len(REQUESTS) - batch
    tokens = generate(mesh["tp"], rows)
    penalise(mesh["tp"], rows)
    print(f"batch {batch}, columns {own_columns(mesh['tp'])}: {tokens}, as unsharded\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
