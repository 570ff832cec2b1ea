"""Turns the LLVM IR of a real compile into a ping-pong kernel, whose upper waves run a barrier behind."""

import re

from handwritten import BARE_BARRIER

_RESULT_STORE = re.compile(r"^  store .*addrspace\(7\)", re.MULTILINE)


def _barrier_if(condition, name, then):
    branch = f"  br i1 {condition}, label %{name}, label %{then}"
    return f"{branch}\n{name}:\n  {BARE_BARRIER}\n  br label %{then}\n{then}:\n"


def staggered(llvm_ir, late_from=128):
    """The threads from `late_from` pass an extra barrier at the start, and the others before the stores.

    Each barrier is doubled, so that even a late wave has reached the first when an early one leaves the
    second. No barrier after the first store of a result may matter.
    """
    doubled = re.sub(r".*call void @llvm.amdgcn.s.barrier\(\).*\n", r"\g<0>\g<0>", llvm_ir)
    header = re.search(r"^define .*%(\d+)\).*\n", doubled, re.MULTILINE)
    stores = _RESULT_STORE.search(doubled).start()
    roles = f"""roles:
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %leader = call i32 @llvm.amdgcn.readfirstlane.i32(i32 %thread)
  %late = icmp uge i32 %leader, {late_from}
  %early = icmp ult i32 %leader, {late_from}
"""
    entry = int(header[1]) + 1  # The first block has the number after the last argument's.
    return (
        doubled[: header.end()]
        + roles
        + _barrier_if("%late", "fall.behind", entry)
        + doubled[header.end() : stores]
        + _barrier_if("%early", "catch.up", "stores")
        + doubled[stores:]
    )


def with_polling(staggered_ir):
    """The late waves poll a flag before their first barrier, and the early ones set it after their last."""
    flag = "ptr addrspace(3) @flag"
    poll = f"""  store volatile i32 0, {flag}, align 4
  br label %poll
poll:
  %seen = load volatile i32, {flag}, align 4
  %unset = icmp eq i32 %seen, 0
  br i1 %unset, label %poll, label %polled
polled:
"""
    return (
        staggered_ir.replace(
            "\ndefine ", "\n@flag = private addrspace(3) global i32 undef, align 4\ndefine ", 1
        )
        .replace("\nfall.behind:\n", f"\nfall.behind:\n{poll}")
        .replace("\ncatch.up:\n", f"\ncatch.up:\n  store volatile i32 1, {flag}, align 4\n")
    )
