"""Imports each pack, and puts its planners ahead of the built-in ones."""

import functools
import importlib.util
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from flag_gems.backends import ConfigError
from flag_gems.runtime.baseline import declare_baseline, plain_baseline
from flag_gems.runtime.context import Context
from flag_gems.runtime.packs.discovery import Pack, found_packs, warn
from flag_gems.runtime.packs.operator import Operator
from flag_gems.runtime.plan import Decline, require
from flag_gems.runtime.registry import OPS, Op, Provider
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import tree_leaves

DECLARATIONS: dict[str, Operator] = {}
"""By name, the best-ranked pack's."""


def load_packs() -> None:
    for found in found_packs():
        if found.pack and not found.problem:
            try:
                load(found.pack)
            except ConfigError as error:
                found.skip(str(error))


def load(pack: Pack) -> None:
    """Attaches all of its ops, behind those of the packs loaded before; or none, and raises ConfigError."""
    declared = declarations(pack)
    hosts = [host_of(declaration) for declaration in declared]
    for declaration, host in zip(declared, hosts, strict=True):
        # An earlier op of this very pack may have become its host meanwhile.
        _attach(declaration, _guarded(provider_of(pack, declaration)), host or host_of(declaration))


def declarations(pack: Pack) -> list[Operator]:
    """Those that the manifest lists, each followed by its backward. Raises ConfigError."""
    if not pack.ops:
        return []
    exported = {x.name: x for x in vars(_imported(pack.folder)).values() if isinstance(x, Operator)}
    if missing := [name for name in pack.ops if name not in exported]:
        raise ConfigError(f"{pack.folder}: its manifest lists {missing[0]}, but it exports no such Operator")
    return [each for name in pack.ops for each in exported[name].with_backward()]


def _imported(folder: Path) -> ModuleType:
    """By its place, so that a folder of packs need not be on `sys.path`."""
    name, source = folder.name, folder / "__init__.py"
    if module := sys.modules.get(name):
        if Path(getattr(module, "__file__", None) or "").resolve() != source.resolve():
            raise ConfigError(f"{folder}: another package named {name} is imported already")
        return module
    spec: Any = importlib.util.spec_from_file_location(name, source)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # A stranger's code can raise anything.
        for partial in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[partial]
        raise ConfigError(f"{folder}: importing it raised {type(error).__name__}: {error}") from error
    return module


def host_of(declaration: Operator) -> Op | None:
    """The op that it would be one more provider of. Raises ConfigError if its name is taken."""
    own, namesake = declaration.alone, OPS.get(declaration.name)
    if own.aten and (host := next((op for op in OPS.values() if own.aten[0] in op.aten), None)):
        return host
    if namesake is None:
        return None
    if own.aten or namesake.aten or not namesake.providers[-1].from_pack:
        raise ConfigError(f"there is already another op named {own.name}; override it by aten=, or rename")
    if (theirs := DECLARATIONS[own.name].parameters) != declaration.parameters:
        raise ConfigError(f"{own.name} takes ({', '.join(theirs)}) in a pack that outranks this one")
    return namesake


def provider_of(pack: Pack, declaration: Operator) -> Provider:
    planner = declaration.alone.providers[0].planner

    @functools.wraps(planner)
    def plan(ctx: Context, *args: Any, **kwargs: Any) -> Any:
        for x in tree_leaves((args, kwargs)) if pack.dtypes else ():
            if isinstance(x, TensorSpec) and x.dtype.is_floating_point:
                name = str(x.dtype).removeprefix("torch.")
                require(name in pack.dtypes, f"the pack was built without {name}")
        return planner(ctx, *args, **kwargs)

    return Provider(pack.name, plan, from_pack=True, overloads=declaration.alone.aten)


def _guarded(provider: Provider) -> Provider:
    """A planner that crashes declines."""
    say = functools.cache(warn)

    @functools.wraps(provider.planner)
    def plan(*args: Any, **kwargs: Any) -> Any:
        try:
            return provider.planner(*args, **kwargs)
        except Decline:
            raise
        except Exception as error:
            say(f"passes over the pack {provider.name}, whose planner raised {type(error).__name__}: {error}")
            raise Decline(f"its planner raised {type(error).__name__}") from error

    return replace(provider, planner=plan)


def _attach(declaration: Operator, provider: Provider, host: Op | None) -> None:
    if host is None:
        taken = {overload for op in OPS.values() for overload in op.aten}
        free = tuple(overload for overload in declaration.alone.aten if overload not in taken)
        host = OPS[declaration.name] = replace(declaration.alone, providers=[], aten=free)
        declare_baseline(host, plain_baseline(host))
    host.providers.insert(sum(other.from_pack for other in host.providers), provider)
    DECLARATIONS.setdefault(declaration.name, declaration)
    if not host.aten:
        declaration.called = host
