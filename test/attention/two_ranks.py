"""One of the processes of test_backend_distributed.py. Its arguments are its rank and a file to meet at."""

import sys

import torch
from backend_cases import GROUPED, ON, normal, projections
from test_backend_operators import packed, sequences
from torch import distributed
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

from layout_passes.pipelines import merge_attention, use_in_torch
from layout_passes.pipelines import scaled_dot_product_attention as attention


def results_of(function, inputs):
    torch.manual_seed(0)
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, output.detach())


def check_sharded(function, inputs, placements, moves_nothing=True):
    shards = [
        distribute_tensor(x.detach(), mesh, [each]).requires_grad_()
        for x, each in zip(inputs, placements, strict=True)
    ]
    with CommDebugMode() as communication:
        results = results_of(function, shards)
    if moves_nothing:
        assert communication.get_total_counts() == 0 and results[0].placements == shards[0].placements
    gathered = [each.full_tensor() for each in results]
    if rank == 0:  # The other has the same, and would only compile the same programs again.
        for got, wanted in zip(gathered, results_of(function, inputs), strict=True):
            torch.testing.assert_close(got, wanted, atol=4e-3, rtol=4e-3)


def grouped(*inputs, **settings):
    return attention(*inputs, **settings, **GROUPED)


def as_in_a_model(*by_token):
    return grouped(*(each.transpose(1, 2) for each in by_token)).transpose(1, 2).flatten(2)


def with_split_keys(query, key, value):
    output, lse = grouped(query, key.chunk(2, 2)[rank], value.chunk(2, 2)[rank], return_lse=True)
    gathered = (DTensor.from_local(each[None], mesh, [Shard(0)]).full_tensor() for each in (output, lse))
    return merge_attention(*gathered)[0]


rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
mesh, batch, heads = init_device_mesh("cpu", (2,)), Shard(0), Shard(1)

bias = normal(1, 4, 21, 32, dtype="float32").requires_grad_()
check_sharded(grouped, [*projections(batch=3), bias], [batch, batch, batch, Replicate()])
check_sharded(grouped, projections(), [heads] * 3)
by_token = [each.detach().transpose(1, 2).requires_grad_() for each in projections()]
check_sharded(as_in_a_model, by_token, [Shard(1)] * 3, moves_nothing=False)
check_sharded(lambda *x: grouped(*x, None, 0.3), projections(), [batch] * 3, moves_nothing=False)
inputs, offsets = sequences(torch)
check_sharded(lambda *x: packed(*x, offsets)[0], inputs, [heads] * 3)
# Three key heads do not divide by two, so a split by heads would pair them with the wrong queries.
uneven = [normal(2, count, 9, 32, seed=count).requires_grad_() for count in (6, 3, 3)]
check_sharded(grouped, uneven, [heads] * 3, moves_nothing=False)
with use_in_torch(ON, strict=True) as switch:
    theirs = torch.nn.functional.scaled_dot_product_attention
    check_sharded(lambda *x: theirs(*x, enable_gqa=True), projections(), [batch] * 3)
assert switch.ours == (2 if rank == 0 else 1)

(output, *gradients), (whole, *wanted) = (results_of(f, projections()) for f in (with_split_keys, grouped))
torch.testing.assert_close(output, whole, atol=4e-3, rtol=4e-3)
for gradient, each in zip(gradients, wanted, strict=True):
    distributed.all_reduce(gradient := gradient.float().contiguous())
    torch.testing.assert_close(gradient, each.float(), atol=8e-3, rtol=8e-3)
distributed.destroy_process_group()
print("all agree")
