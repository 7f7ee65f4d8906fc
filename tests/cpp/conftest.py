import pytest

from flag_gems.dispatch.cpp import extension
from tests.launch.conftest import on_stand_in  # noqa: F401


@pytest.fixture
def built(monkeypatch):
    """Asks for the C++ layer. Where the whole run asks for it, its absence is a failure."""
    if problem := extension.problem():
        (pytest.fail if extension.is_asked_for() else pytest.skip)(problem)
    monkeypatch.setenv(extension.VARIABLE, "1")
