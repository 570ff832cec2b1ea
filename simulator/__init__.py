"""Runs a compiled program's LLVM IR on the CPU, finds its faults and counts its work.

It knows nothing of our passes. `layout_passes.pipelines` has the calls for users.
"""
