import pytest

from tests.launch import stand_in


@pytest.fixture(scope="session")
def on_stand_in(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("stand_in"))
