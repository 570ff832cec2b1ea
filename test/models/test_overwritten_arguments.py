"""A `forward` that changes an argument in place, as IREE's FX importer writes it."""

import pytest
from support.arrays import assert_close

from layout_passes.pipelines import Runnable

pytestmark = pytest.mark.torch


def read_late(x, w):
    old = x.flip(0) * 2
    x.copy_(w * 3)
    return old.flip(1) + (w @ w).softmax(1).flip(0)


def reversed_in_place(x, w):
    x.copy_((x + 1).flip(0) * w)
    return w * 2


def old_value_returned(x, w):
    old = x.clone()
    x.add_(w)
    return old


def means_used_twice(x, w):
    """It changes nothing. One dispatch reaches another both as it is and reshaped."""
    means = x[:16].mean(1, keepdim=True)
    return means.reshape(1, 16) + means[:, 0:1:3].reshape(1, 16) + 1


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (read_late, "gfx942"),
        (reversed_in_place, "sm_80"),
        (old_value_returned, "gfx1100"),
        (means_used_twice, "sm_80"),
    ],
)
def test_every_read_sees_the_argument_as_it_came(function, target):
    import torch
    from iree.compiler.extras.fx_importer import FxImporter

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return function(x, w)

    torch.manual_seed(0)
    x, w = torch.randn(2, 128, 128).unbind()
    importer = FxImporter()
    importer.import_program(torch.export.export(Model(), (x.clone(), w.clone())).run_decompositions())
    (result,) = Runnable.from_string(str(importer.module_op), target=target).run([x.numpy(), w.numpy()])
    assert_close(result, function(x.clone(), w), 1e-4)
