import pytest

from flag_gems.backends.catalog import load_catalog
from tests.install.local_index import make_venv, origins, pinned_version, versions

BACKENDS = load_catalog().backends.values()


def publish(backend, pypi, vendor):
    """Every package, and on the wrong index an impostor of the same name and version."""
    for index in (pypi, vendor):
        for package in backend.packages:
            requires = ["triton==3.6.0", "sympy"] if package.name == "torch" else []
            index.add(package.name, pinned_version(package), requires)
        for layers in backend.compilers.values():
            for package in layers:
                index.add_compiler(package.name, pinned_version(package))
        index.add("sympy", "1.0")


@pytest.mark.parametrize(
    ("backend", "compiler"),
    [pytest.param(b, compiler, id=f"{b.name}-{compiler}") for b in BACKENDS for compiler in b.compilers],
)
def test_each_package_comes_from_its_own_index(backend, compiler, install, pypi, vendor, tmp_path):
    for sibling in BACKENDS:
        if sibling.vendor == backend.vendor:  # They share an index.
            publish(sibling, pypi, vendor)
    environment = make_venv(tmp_path / "venv", backend.python[0])

    install(environment, backend.name, compiler)

    layers = backend.compilers[compiler]
    installed = versions(environment)
    assert installed.keys() == {"sympy", *(package.name for package in (*backend.packages, *layers))}
    modules = {package.name.replace("-", "_"): package for package in backend.packages} | {
        "triton": layers[-1]
    }
    expected = [f"{package.index} {package.name} {pinned_version(package)}" for package in modules.values()]
    assert origins(environment, "sympy", *modules) == ["pypi sympy 1.0", *expected]
