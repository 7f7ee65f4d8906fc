import pytest

from flag_gems.backends.catalog import catalog
from flag_gems.install.choice import choose_compilers, choose_locations
from flag_gems.install.installer import find_installer
from flag_gems.install.setup import Setup
from tests.install.local_index import Index, isolate


@pytest.fixture
def pypi(tmp_path, monkeypatch):
    index = Index(tmp_path / "pypi")
    isolate(monkeypatch, index, tmp_path / "cache")
    return index


@pytest.fixture
def vendor(tmp_path):
    return Index(tmp_path / "vendor")


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def install(pypi, vendor, warnings):
    """Installs a backend with the local index in place of the vendor's."""

    def run(environment, name, compiler=None, pip="uv pip", indexes=()):
        backend = catalog().backend(name)
        settings = [*(f"{index}={vendor.url}" for index in backend.indexes), *indexes]
        setup = Setup(
            backend,
            choose_compilers(backend, compiler),
            choose_locations(backend, settings),
            environment,
            find_installer(pip, environment.python),
        )
        return setup.run(lambda message: None, warnings.append)

    return run
