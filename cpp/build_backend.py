"""scikit-build-core, under the name flag-gems-cpp-<backend>. A pyproject.toml cannot compute a name."""

import contextlib
import os
import re
import runpy
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scikit_build_core import build

_HERE = Path(__file__).resolve().parent

Settings = dict[str, Any] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    with _named_project(config_settings) as settings:
        return build.get_requires_for_build_wheel(settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    destination = os.path.abspath(wheel_directory)
    with _named_project(config_settings) as settings:
        return build.build_wheel(destination, settings)


def _backend(settings: dict[str, Any]) -> str:
    """As CMake will read it: the last definition wins."""
    defines = (f"{key}={value}" for key, value in settings.items() if key.startswith("cmake.define."))
    sources = (
        *defines,
        os.environ.get("SKBUILD_CMAKE_DEFINE", ""),
        os.environ.get("SKBUILD_CMAKE_ARGS") or str(settings.get("cmake.args", "")),
        os.environ.get("CMAKE_ARGS", ""),
    )
    named = re.findall(r"""FLAGGEMS_BACKEND(?::STRING)?=["']?([A-Za-z]+)""", " ".join(sources))
    return named[-1].lower() if named else "cuda"


@contextlib.contextmanager
def _named_project(given: Settings) -> Iterator[dict[str, Any]]:
    """Works in a temporary folder that holds the complete pyproject.toml."""
    settings = dict(given or {})
    version = runpy.run_path(str(_HERE.parent / "src/flag_gems/__init__.py"))["__version__"]
    project = f"""
[project]
name = "flag-gems-cpp-{_backend(settings)}"
version = "{version}"
description = "The C++ dispatch layer of flag_gems"
license = "Apache-2.0"
license-files = ["LICENSE"]
"""
    build_folder = os.environ.pop("SKBUILD_BUILD_DIR", None) or settings.get("build-dir", "build/{cache_tag}")
    settings |= {"cmake.source-dir": str(_HERE), "build-dir": str(_HERE / build_folder)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text((_HERE / "pyproject.toml").read_text() + project)
        shutil.copy(_HERE.parent / "LICENSE", folder)
        os.chdir(folder)
        try:
            yield settings
        finally:
            os.chdir(_HERE)
