"""An install from start to end: fetch beside the environment, swap the files in, verify or swap back."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
from packaging.utils import canonicalize_name

from flag_gems.backends.backend import DEFAULT_INDEX, Backend, Package
from flag_gems.install import choice
from flag_gems.install.choice import Location, require_python
from flag_gems.install.environment import (
    Distribution,
    Environment,
    InstallError,
    RequestError,
    block,
    conflicts,
    distributions,
    read_script,
    sdk_paths,
    unrecorded,
    with_block,
)
from flag_gems.install.installer import Command, Installer, without_passwords, write_stand_in
from flag_gems.install.transaction import Plan, Transaction, known_compilers, make_plan, swap

# The last step of an install: does the stack import, in a shell that has activated the environment?

_IMPORTS = "import torch, triton, triton.language"


def import_command(environment: Environment) -> Command:
    # Vendors' plugins need the driver, which a machine that builds an image does not have.
    return Command([environment.python, "-c", _IMPORTS], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})


def verify(backend: Backend, environment: Environment) -> None:
    script = block(backend, environment.prefix)
    # Vendors' scripts read "$@" when sourced, so the command cannot travel there.
    shell = Command(["bash", "-c", f"{script}\ncd / && {import_command(environment)}"])
    try:
        shell.run("import the new torch and Triton")
    except InstallError as error:
        missing = missing_sdk(backend, environment.prefix)
        advice = f"\nInstall the vendor's SDK first; missing: {', '.join(missing)}" if missing else ""
        raise InstallError(f"{error}{advice}") from None


def missing_sdk(backend: Backend, prefix: Path) -> list[str]:
    if backend.stock_triton:
        return []  # Stock wheels bring the libraries and the assembler that they need.
    return [path for path in sdk_paths(backend, prefix) if not os.path.exists(path)]


@dataclass(frozen=True)
class Outcome:
    backend: str
    compiler: str
    changed: bool
    versions: dict[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Setup:
    backend: Backend
    compilers: tuple[str, ...]
    """The next is used when one cannot be fetched."""
    locations: Mapping[str, Location]
    environment: Environment
    installer: Installer

    def check(self) -> None:
        """Raises what `run` would raise before its first step."""
        environment = self.environment
        require_python(self.backend, environment.version, environment.prefix)
        if environment.managed_by_system:
            raise RequestError(f"{environment.python} belongs to the system. Use a venv, as ./setup.sh does.")
        if not all(os.access(folder, os.W_OK) for folder in (environment.prefix, environment.site)):
            raise RequestError(f"{environment.prefix} is not writable. Use a venv, as ./setup.sh does.")
        stack = {p.name for p in self.backend.packages if not p.is_library} | known_compilers()
        if legacy := " ".join(sorted(unrecorded(environment.site) & stack)):
            raise RequestError(
                f"{legacy}: installed with no record of files. Run `pip uninstall {legacy}` first."
            )

    def steps(self) -> list[str]:
        """What `run` would do now, found without the network."""
        plan = self._plan(self.compilers[0])
        steps = [f"Fetch: {self._fetch_command(package)}" for package in _compiler_first(plan)]
        if plan.replaces_compiler and len(self.compilers) > 1:
            for package in self.backend.compilers[self.compilers[1]]:
                steps.append(f"Only if {plan.compiler} cannot be fetched: {self._fetch_command(package)}")
        if plan.resolve:
            redirected = [f"<metadata of {package.name}>" for package in plan.stack]
            steps.append(f"Resolve: {self._resolve_command(plan, redirected)}")
            steps.append(f"Fetch: {self._dependency_command(['<what that finds missing>'])}")
        steps += [f"Remove {distribution}" for distribution in plan.remove]
        if plan.resolve:
            steps.append(f"Move what was fetched into {self.environment.site}")
        if self._new_script() is not None:
            script = self.environment.activation_script
            lines = block(self.backend, self.environment.prefix).rstrip()
            steps.append(f"Write into {script}:\n{lines}" if lines else f"Remove the block from {script}")
        if steps:
            steps.append(f"Verify, and undo everything if it fails: {import_command(self.environment)}")
        return steps

    def run(self, progress: Callable[[str], None], warn: Callable[[str], None]) -> Outcome:
        self.check()
        with self._workspace():
            script = self._new_script()
            plan, fetched = self._fetch_stack(progress, warn)
            dependencies = self._fetch_dependencies(plan, fetched, progress) if plan.resolve else []
            incoming = [*dependencies, *(fetched[package] for package in plan.fetch)]
            changed = bool(incoming or plan.remove) or script is not None
            with Transaction(self.environment.work_folder / "old", self.environment.site) as transaction:
                if changed:
                    progress("Installing")
                    swap(transaction, self.environment.site, plan, incoming)
                    if script is not None:
                        transaction.write(self.environment.activation_script, script)
                    progress("Verifying")
                    verify(self.backend, self.environment)
                installed = distributions(self.environment.site)
                self._write_receipt(transaction, plan, installed)
        warnings = conflicts(installed, {d.name for d in incoming} - plan.compiler_names)
        if missing := missing_sdk(self.backend, self.environment.prefix):
            warnings.append(f"The vendor's SDK is incomplete; missing: {', '.join(missing)}")
        versions = {package.name: installed[package.name].version for package in plan.stack}
        return Outcome(self.backend.name, plan.compiler, changed, versions, warnings)

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[None]:
        folder = self.environment.work_folder
        try:
            with filelock.FileLock(f"{folder}.lock", blocking=False):
                shutil.rmtree(folder, ignore_errors=True)
                try:
                    yield
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
        except filelock.Timeout:
            raise InstallError(f"Another flaggems-setup is at work in {self.environment.prefix}.") from None
        except OSError as error:
            raise InstallError(f"Could not install: {error}") from error

    def _plan(self, compiler: str) -> Plan:
        installed = distributions(self.environment.site)
        return make_plan(self.backend, compiler, installed, choice.read_receipt(self.environment.prefix))

    def _new_script(self) -> str | None:
        """None if the activation script is right as it is."""
        script = self.environment.activation_script
        text = with_block(script, block(self.backend, self.environment.prefix))
        return None if text == read_script(script) else text

    def _fetch_stack(
        self, progress: Callable[[str], None], warn: Callable[[str], None]
    ) -> tuple[Plan, dict[Package, Distribution]]:
        for compiler, fallback in zip(self.compilers, (*self.compilers[1:], None), strict=True):
            plan = self._plan(compiler)
            fetched = {}
            for package in _compiler_first(plan):
                try:
                    fetched[package] = self._fetch(package, progress)
                except InstallError as error:
                    if not fallback or package not in self.backend.compilers[compiler]:
                        raise
                    warn(f"{error}\n{compiler} is out of reach, so {fallback} is used instead.")
                    break
            else:
                break
        return plan, fetched

    def _fetch(self, package: Package, progress: Callable[[str], None]) -> Distribution:
        source = without_passwords(str(self.locations[package.index] or "the default index"))
        progress(f"Fetching {package.requirement} from {source}")
        try:
            self._fetch_command(package).run(f"fetch {package.requirement} from {source}")
        except InstallError as error:
            advice = f"To use a mirror or a folder of wheels, pass --index {package.index}=LOCATION."
            raise InstallError(f"{error}\n{advice}") from None
        return _unpacked(self._folder(package), [package.name])[0]

    def _fetch_dependencies(
        self, plan: Plan, fetched: Mapping[Package, Distribution], progress: Callable[[str], None]
    ) -> list[Distribution]:
        progress("Resolving dependencies")
        installed = distributions(self.environment.site)
        folder = self.environment.work_folder / "metadata"
        stack = [fetched.get(package) or installed[package.name] for package in plan.stack]
        redirected = [write_stand_in(member, plan.compiler_names, folder).as_uri() for member in stack]
        done = self._resolve_command(plan, redirected).run(
            "resolve the dependencies (one that only the vendor has must be listed in the backend's packages)"
        )
        provided = plan.compiler_names | {member.name for member in stack}
        resolved = {
            canonicalize_name(name): version for name, version in self.installer.resolved(done).items()
        }
        pins = {name: f"{name}=={version}" for name, version in resolved.items() if name not in provided}
        if not pins:
            return []
        progress(f"Fetching {len(pins)} dependencies")
        self._dependency_command(list(pins.values())).run("fetch the dependencies")
        return _unpacked(self.environment.work_folder / "dependencies", list(pins))

    def _write_receipt(
        self, transaction: Transaction, plan: Plan, installed: Mapping[str, Distribution]
    ) -> None:
        packages = {p.name: choice.entry(p, self.backend.vendor, installed[p.name]) for p in plan.stack}
        new = choice.Receipt(self.backend.name, plan.compiler, packages)
        if new != choice.read_receipt(self.environment.prefix):
            transaction.write(self.environment.prefix / choice.FILE_NAME, new.to_json())

    def _folder(self, package: Package) -> Path:
        return self.environment.work_folder / "stack" / package.name

    def _fetch_command(self, package: Package) -> Command:
        return self.installer.fetch(
            [package.requirement], self.locations[package.index], self._folder(package)
        )

    def _resolve_command(self, plan: Plan, redirected: Sequence[str]) -> Command:
        libraries = [package.requirement for package in plan.libraries]
        return self.installer.resolve([*redirected, *libraries], self.locations[DEFAULT_INDEX])

    def _dependency_command(self, pins: Sequence[str]) -> Command:
        folder = self.environment.work_folder / "dependencies"
        return self.installer.fetch(pins, self.locations[DEFAULT_INDEX], folder)


def _compiler_first(plan: Plan) -> list[Package]:
    """So that falling back to another compiler wastes no download of torch."""
    return sorted(plan.fetch, key=lambda package: package not in plan.backend.compilers[plan.compiler])


def _unpacked(folder: Path, names: Sequence[str]) -> list[Distribution]:
    sites = {
        info.parent for pattern in ("*/*/*", "local/*/*/*") for info in folder.glob(f"{pattern}/*.dist-info")
    }
    found = {name: distribution for site in sites for name, distribution in distributions(site).items()}
    if missing := [name for name in names if name not in found]:
        raise InstallError(f"The installer reported success, but {folder} lacks {', '.join(missing)}.")
    return [found[name] for name in names]
