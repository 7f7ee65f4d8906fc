"""What must be fetched and removed to get from an environment's state to a backend's stack."""

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from flag_gems.backends.backend import Backend, Package
from flag_gems.backends.catalog import catalog
from flag_gems.install.receipt import Receipt, entry
from flag_gems.install.site_packages import Distribution, are_intact, are_met


@dataclass(frozen=True)
class Plan:
    backend: Backend
    compiler: str
    stack: tuple[Package, ...]
    """torch, the vendor's packages and the compiler: each is fetched by itself from its own index."""
    libraries: tuple[Package, ...]
    """The backend's ordinary packages, resolved with the stack's dependencies."""
    fetch: tuple[Package, ...]
    """The part of the stack that is missing, damaged or another build."""
    remove: tuple[Distribution, ...]
    """Other compilers and other vendors' packages, and what `fetch` replaces."""
    resolve: bool
    compiler_names: frozenset[str]
    """Every name that a compiler goes by. A dependency on one is met by the chosen compiler."""

    @property
    def replaces_compiler(self) -> bool:
        return self.backend.compilers[self.compiler][0] in self.fetch


def make_plan(
    backend: Backend, compiler: str, installed: Mapping[str, Distribution], receipt: Receipt | None
) -> Plan:
    recorded = receipt.packages if receipt else {}
    layers = backend.compilers[compiler]
    libraries = tuple(p for p in backend.packages if p.is_library)
    frameworks = tuple(p for p in backend.packages if p not in libraries)
    stack = (*frameworks, *layers)
    wanted = {package.name for package in (*stack, *libraries)}

    def are_current(*packages: Package) -> bool:
        return all(
            p.name in installed and recorded.get(p.name) == entry(p, backend.vendor, installed[p.name])
            for p in packages
        ) and are_intact(installed[p.name] for p in packages)

    compiler_names = known_compilers() | {d.name for d in installed.values() if d.is_compiler}
    rivals = (compiler_names & installed.keys()) - wanted
    fetch = tuple(package for package in frameworks if not are_current(package))
    # Compilers share files, so removing or replacing one damages the rest.
    if rivals or not are_current(*layers):
        fetch += layers
    # torch loads any plugin that it finds, and fails with one that was built for another torch.
    plugins = {canonicalize_name(b.plugin) for b in catalog().backends.values() if b.plugin}
    ours = {
        name for name, was in recorded.items() if name in installed and _is_unchanged(was, installed[name])
    }
    leaving = ((rivals | plugins | ours) - wanted) | {package.name for package in fetch}
    requirements = [Requirement(package.requirement) for package in (*frameworks, *libraries)]
    if not fetch:
        requirements += [requirement for p in layers for requirement in installed[p.name].needs()]
    return Plan(
        backend=backend,
        compiler=compiler,
        stack=stack,
        libraries=libraries,
        fetch=fetch,
        remove=tuple(distribution for name, distribution in installed.items() if name in leaving),
        resolve=bool(fetch) or not are_met(requirements, installed, compiler_names),
        compiler_names=frozenset(compiler_names),
    )


def known_compilers() -> set[str]:
    backends = catalog().backends.values()
    names = {package.name for b in backends for packages in b.compilers.values() for package in packages}
    return names | {
        "pytorch-triton",
        "pytorch-triton-rocm",
    }  # What torch's nightly and older ROCm builds use.


def _is_unchanged(was: Mapping[str, str], distribution: Distribution) -> bool:
    return was["fingerprint"] == distribution.fingerprint
