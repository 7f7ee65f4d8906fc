import os
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores, and idle threads of torch and numpy spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _left_as_found(tmp_path_factory, monkeypatch):
    """No test sees another's patches or counts, or the user's tuning tables and policy."""
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "flag_gems_cache"))
    monkeypatch.delenv("FLAGGEMS_POLICY", raising=False)
    yield
    if activation := sys.modules.get("flag_gems.dispatch.activation"):
        activation.disable()
    if stats := sys.modules.get("flag_gems.runtime.stats"):
        stats.reset_stats()


@pytest.fixture
def planning_gluon(monkeypatch):
    """Planners take the installed Gluon for the one that was checked. Its kernels may not compile."""
    from flag_gems.runtime.triton_adapter import gluon

    pytest.importorskip("triton.experimental.gluon.language.nvidia.hopper")
    monkeypatch.setattr("triton.__version__", gluon.CHECKED_VERSION)
    monkeypatch.setattr(gluon, "_what_differs", lambda: None)
