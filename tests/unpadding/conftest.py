import pytest

from flag_gems.fusion.layers import Layer
from flag_gems.fusion.unpadding.layers import PackedLayer
from tests.fusion.conftest import _no_swap_outlives_its_test  # noqa: F401


@pytest.fixture(autouse=True)
def padded_layers_run_their_own_code(monkeypatch):
    """A capture takes a second or more, and other tests cover the padded graphs."""
    monkeypatch.setattr(PackedLayer, "_graph", Layer._graph)
    monkeypatch.setattr(Layer, "_graph", lambda *call: "this test captures only packed layers")
