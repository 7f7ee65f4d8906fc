"""Names the hardware, the versions and the commit of a run."""

import datetime
import os
import platform
import subprocess
from pathlib import Path

import torch
import triton

import flag_gems
from benchmark.run_file import Run
from flag_gems.backends import Target, active_backend
from flag_gems.backends.backend import installed_version


def new_run(target: Target, commit: str | None) -> Run:
    versions = {
        "flag_gems": flag_gems.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cudnn": torch.backends.cudnn.version() if torch.cuda.is_available() else None,
    }
    versions |= {x: installed_version(x) for x in ("flagtree", "transformers", "peft", "liger-kernel")}
    return Run(
        chip=target.device_name or target.name,
        backend=active_backend().name,
        commit=commit or _checkout_commit(),
        date=datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        host=f"{platform.machine()}, {os.cpu_count()} cores",
        versions={name: str(version) for name, version in versions.items() if version},
    )


def _checkout_commit() -> str:
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.check_output(
            describe, cwd=Path(__file__).parent, stderr=subprocess.PIPE, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
