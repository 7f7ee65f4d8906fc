import subprocess
import sys
from pathlib import Path

from tools.resuming import RESTART

TESTS = """
import os, sys, types

def lose_the_device():
    def synchronize():
        raise RuntimeError("an illegal memory access")
    device = types.SimpleNamespace(synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(get_device_module=lambda: device)

def test_before(): open("ran", "a").write("before ")
def test_sticky(): lose_the_device(); assert False
def test_crash(): os._exit(139)
def test_stopped():
    if not os.path.exists("stopped"):
        open("stopped", "w"); raise KeyboardInterrupt
    open("ran", "a").write("stopped ")
def test_after(): open("ran", "a").write("after")
"""


def test_each_run_continues_the_last_and_the_verdict_covers_them_all(tmp_path):
    (tmp_path / "test_these.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tools.resuming", "--journal=journal.txt"]
    environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    runs = [subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True) for _ in range(5)]
    assert [run.returncode for run in runs] == [RESTART, 139, 2, 1, 1]
    assert (tmp_path / "ran").read_text() == "before stopped after"
    assert "test_sticky" in (tmp_path / "journal.failures").read_text()
