import os
import subprocess
import sys

import pytest
from conftest import REPOSITORY

pytestmark = pytest.mark.distributed


def test_both_extras_resolve_together_at_the_tested_versions():
    """For Linux with CUDA, as on a cluster. It needs the package index, and installs nothing."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--system-certs", "--quiet"]
    command += [
        "pyproject.toml",
        "--extra=vllm",
        "--extra=deepspeed",
        "--constraints=constraints.txt",
    ]
    found = subprocess.run(
        command,
        cwd=REPOSITORY,
        env=os.environ | {"DS_BUILD_OPS": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert found.returncode == 0, found.stderr
    assert {"vllm", "deepspeed", "trl"} <= {
        line.partition("==")[0] for line in found.stdout.split()
    }
