"""Two processes over gloo give the unsharded results and gradients. two_ranks.py has the cases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from backend_cases import IS_SIMULATED

pytestmark = [pytest.mark.torch, pytest.mark.skipif(not IS_SIMULATED, reason="it would need two GPUs")]


def test_two_ranks_agree_with_one(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    folders = os.pathsep.join(str(script.parents[up]) for up in (2, 1))
    environment = {**os.environ, "PYTHONPATH": folders, "GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, script, rank, tmp_path / "meeting"] for rank in "01")
    ranks = [subprocess.Popen(each, env=environment, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        assert [rank.communicate(timeout=600)[0] for rank in ranks] == ["all agree\n"] * 2
    finally:
        for rank in ranks:
            rank.kill()
