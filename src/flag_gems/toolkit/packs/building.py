"""From a project to a wheel. The project is only read: the build works on a copy."""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import build
import pyproject_hooks
import triton

from flag_gems.backends import Target
from flag_gems.backends.files import not_among
from flag_gems.install.environment import InstallError, RequestError
from flag_gems.runtime.packs import loading, precompiled
from flag_gems.runtime.packs.discovery import MANIFEST, Pack, floating_dtypes, manifest_text
from flag_gems.runtime.shapes_file import ExactCall, read_calls
from flag_gems.toolkit.packs.compiling import TargetFailure, compile_all, launches_for
from flag_gems.toolkit.packs.installing import open_project, read_wheel


@dataclass(frozen=True)
class Options:
    out: Path
    targets: Sequence[Target] = ()
    shapes: Path | None = None
    vendor: str | None = None
    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    keep_going: bool = False
    keep_intermediate: bool = False
    jobs: int = 1

    def log(self, target: Target) -> Path:
        return self.out / "logs" / f"{target.name}.log"


@dataclass
class Built:
    wheel: Path | None = None
    kernels: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Both are by target."""


def build_pack(folder: Path, options: Options) -> Built:
    """There is no wheel if a target failed, unless `keep_going`."""
    pack, recorded = _narrowed(open_project(folder), options)
    built = Built()
    keys: dict[str, str] = {}
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        stage = Path(scratch, "project")
        package = stage / pack.folder.name
        _copy_project(pack.folder, stage, options.out)
        (package / MANIFEST).write_text(manifest_text(pack), encoding="utf-8")
        for target in options.targets:
            try:
                own = _precompile(target, pack, recorded, package, options)
            except TargetFailure as failure:
                built.failures[target.name] = str(failure)
                with options.log(target).open("a", encoding="utf-8") as log:
                    print(f"Failed: {failure}", file=log)
                if not options.keep_going:
                    return built
            else:
                built.kernels[target.name] = len(own)
                keys |= dict.fromkeys(own, target.name)
        if keys:
            precompiled.write_index(package, keys, triton.__version__)
        wheel = _wheel(stage, Path(scratch))
        read_wheel(wheel)  # Raises if pyproject.toml leaves out the entry point or the manifest.
        draft = shutil.copyfile(wheel, options.out / f"{wheel.name}.draft")
        built.wheel = draft.replace(options.out / wheel.name)
    return built


def _narrowed(pack: Pack, options: Options) -> tuple[Pack, list[ExactCall]]:
    """The manifest and the recorded calls, less what the options leave out."""
    declared = loading.declarations(pack)
    from flag_gems.ops.catalog import OPS  # It loads the packs, so the project must be opened before.

    for declaration in declared:
        if declaration.called is declaration.alone:
            loading.host_of(declaration)  # Raises if the pack would be skipped once installed.
    recorded = read_calls(options.shapes) if options.shapes else []
    known = [*pack.ops, *(name for name in OPS if any(call.op.name == name for call in recorded))]
    for kind, names, accepted in (
        ("op", options.ops, known),
        ("dtype", options.dtypes, pack.dtypes or floating_dtypes()),
    ):
        if unknown := [name for name in names if name not in accepted]:
            raise RequestError(
                f"there is no {kind} {unknown[0]!r} to build; {not_among(unknown[0], accepted)}"
            )
    narrowed = replace(
        pack,
        vendor=pack.vendor if options.vendor is None else options.vendor,
        ops=tuple(name for name in pack.ops if name in (options.ops or known)),
        dtypes=tuple(options.dtypes) or pack.dtypes,
    )
    return narrowed, [call for call in recorded if call.op.name in (options.ops or known)]


def _copy_project(package: Path, stage: Path, out: Path) -> None:
    """The package, and the files beside it that pyproject.toml may name."""
    left_out = (out.resolve(), package / precompiled.FOLDER)

    def unwanted(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name == "__pycache__" or Path(folder, name) in left_out]

    shutil.copytree(package, stage / package.name, ignore=unwanted, copy_function=shutil.copyfile)
    (stage / package.name).chmod(0o755)
    for file in filter(Path.is_file, package.parent.iterdir()):
        (stage / file.name).symlink_to(file)


def _precompile(
    target: Target, pack: Pack, recorded: Sequence[ExactCall], package: Path, options: Options
) -> list[str]:
    log = options.log(target)
    log.parent.mkdir(exist_ok=True)
    log.write_text(f"{pack.name} for {target.name}, with Triton {triton.__version__}\n", encoding="utf-8")
    try:
        launches = launches_for(target, pack, recorded)
    except Exception as error:  # The author's planner and cases run here.
        raise TargetFailure(f"planning raised {type(error).__name__}: {error}") from error
    kernels = compile_all(launches, target, options.jobs, log)
    for kernel in kernels:
        kernel.copy(kernel.needed, package / precompiled.FOLDER / kernel.key)
        if options.keep_intermediate:
            folder = options.out / "intermediate" / target.name / f"{kernel.name}-{kernel.key[:8]}"
            kernel.copy([*kernel.needed, *kernel.intermediate], folder)
    return [kernel.key for kernel in kernels]


def _wheel(project: Path, folder: Path) -> Path:
    """With the build backend of this environment, so that nothing is downloaded."""
    runner: Any = pyproject_hooks.quiet_subprocess_runner
    try:
        return Path(build.ProjectBuilder(project, runner=runner).build("wheel", folder))
    except (build.BuildException, build.BuildBackendException) as error:
        cause = getattr(error, "exception", None)
        said = (
            cause.output.decode(errors="replace") if isinstance(cause, subprocess.CalledProcessError) else ""
        )
        last = said.strip().rpartition("\n")[2] or str(error).replace(str(project), "the project")
        raise InstallError(f"pyproject.toml does not build: {last}") from None
