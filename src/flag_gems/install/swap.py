"""Moves old distributions out of site-packages and fetched ones in."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from flag_gems.install.plan import Plan
from flag_gems.install.site_packages import Distribution, distributions
from flag_gems.install.transaction import Transaction


def swap(transaction: Transaction, site: Path, plan: Plan, incoming: Sequence[Distribution]) -> None:
    installed = distributions(site)
    names = {distribution.name for distribution in (*plan.remove, *incoming)}
    # nvidia-cudnn-cu12 and -cu13 install the same library. Left behind, the overwritten one would
    # pass for installed after a switch back.
    libraries = {path for new in incoming for path in new.files if ".so" in Path(path).suffixes}
    stack = {package.name for package in plan.stack}
    names |= {name for name, old in installed.items() if name not in stack and libraries & old.files.keys()}
    shared = {path for name, other in installed.items() if name not in names for path in other.files}

    # Metadata leaves first and arrives last, so that what a killed run leaves half done counts as absent.
    for old in (installed[name] for name in installed if name in names):
        transaction.remove([old.info, *(_under(site, path) for path in old.files.keys() - shared)])
    if plan.replaces_compiler:
        # Triton loads every backend folder that it finds, whether or not a package still owns it.
        transaction.remove([site / "triton"])
    for new in incoming:
        for path in _metadata_last(new.files):
            source = _under(new.site, path)
            # Two dependencies can share a file, which has then moved with the first.
            if os.path.lexists(source):
                transaction.place(source, _under(site, path))


def _under(site: Path, path: str) -> Path:
    return Path(os.path.normpath(site / path))


def _metadata_last(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: path.endswith(".dist-info/METADATA"))
