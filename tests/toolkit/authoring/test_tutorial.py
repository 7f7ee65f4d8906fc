"""Runs docs/first-op.md in a fresh venv. Each line of a `text` block must be in the output before it."""

import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

import flag_gems
from flag_gems.dispatch.cpp import extension

PAGE = (Path(__file__).parents[3] / "docs/first-op.md").read_text()
STEPS = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)


def make_venv(folder):
    """It borrows this environment's torch, Triton, pip and flag_gems, and has no packs."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "stack.pth").write_text(
        f"{Path(flag_gems.__file__).parents[1]}\n{sysconfig.get_path('purelib')}\n"
    )
    script = folder / "bin/flaggems"
    script.write_text(
        f"#!{folder}/bin/python\nfrom flag_gems.cli.main import main\nraise SystemExit(main())\n"
    )
    script.chmod(0o755)
    return site


@pytest.mark.slow
def test_from_a_scaffold_to_an_uninstall(tmp_path):
    site = make_venv(tmp_path / "venv")
    hidden = ("FLAGGEMS_PACK", "PYTHON", "USE_C_EXTENSION", "VIRTUAL_ENV")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    variables["PATH"] = f"{tmp_path}/venv/bin:{os.environ['PATH']}"
    assert len(STEPS) >= 6
    for commands, expected in STEPS:
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, commands + done.stdout + done.stderr
        if extension.problem() and not extension.is_asked_for():
            expected = expected.replace("Dispatch: C++", "Dispatch: Python, because")
        rest = " ".join(done.stdout.split())
        for line in expected.splitlines():
            _, found, rest = rest.partition(" ".join(line.split()))
            assert found, f"{line!r} is not in the output of\n{commands}\n{done.stdout}\n{done.stderr}"
    assert os.listdir(site) == ["stack.pth"]
