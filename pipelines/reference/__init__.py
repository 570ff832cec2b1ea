"""The reference of `--check`: what a program means, computed op by op with NumPy.

It reads the program before dispatches are formed, so it shares no optimisation and no code generation with
the kernels that it judges. It shares no arithmetic with the simulator either.
"""

# Importing these modules registers their ops.
from layout_passes.pipelines.reference import attention, control, loop_nests, scalars, tensors  # noqa: F401
from layout_passes.pipelines.reference.evaluation import Expected, evaluate

__all__ = ["Expected", "evaluate"]
