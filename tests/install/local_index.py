"""Small wheels, indexes on disk and empty venvs, for installs that need no network."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from flag_gems.install.environment import Environment, distributions

PYTHON = sysconfig.get_python_version()
_OWN_IMPORTS = ("flag_gems", "filelock", "packaging", "platformdirs", "yaml", "rich", "pygments")


class Index:
    """Each package's `ORIGIN` says which index, name and version it came from."""

    def __init__(self, folder):
        self.folder, self.url = folder, folder.as_uri()
        folder.mkdir(parents=True)

    def add(self, name, version, requires=(), module=None, files=None, script=None):
        stem = f"{name.replace('-', '_')}-{Version(version)}"
        module = module or name.replace("-", "_")
        metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
        contents = {
            f"{module}/__init__.py": f"ORIGIN = '{self.folder.name} {name} {version}'\nmain = lambda: 0\n",
            **(files or {}),
            f"{stem}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata, ""]),
            f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        if script:
            contents[f"{stem}.dist-info/entry_points.txt"] = f"[console_scripts]\n{script} = {module}:main\n"
        record = "".join(f"{path},,{len(text.encode())}\n" for path, text in contents.items())
        contents[f"{stem}.dist-info/RECORD"] = f"{record}{stem}.dist-info/RECORD,,\n"
        page = self.folder / canonicalize_name(name)
        page.mkdir(exist_ok=True)
        path = page / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for member, text in contents.items():
                wheel.writestr(member, text)
        links = (f'<a href="{file.as_uri()}">{file.name}</a>' for file in page.glob("*.whl"))
        (page / "index.html").write_text(f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>")
        return path

    def add_compiler(self, name, version, files=None):
        own = {"triton/language.py": "", f"triton/backends/{name}.py": ""}
        return self.add(name, version, module="triton", files=own | (files or {}))


def pinned_version(package):
    """A version that the package's requirement accepts."""
    exact = [s.version for s in Requirement(package.requirement).specifier if s.operator in ("==", "===")]
    return exact[0] if exact else "1.0"


def make_venv(folder, version=PYTHON):
    """The wheels suit any Python, so the venv can claim the version that a backend needs."""
    venv.create(folder, symlinks=True)
    site = folder / f"lib/python{PYTHON}/site-packages"
    return Environment(str(folder / "bin/python"), version, folder, site, managed_by_system=False)


def add_flag_gems(environment):
    """Lets the venv import flag_gems and its dependencies, and still no torch."""
    links = environment.prefix / "links"
    links.mkdir()
    for name in _OWN_IMPORTS:
        (links / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    (environment.site / "links.pth").write_text(str(links))
    return environment


def isolate(monkeypatch, pypi, cache):
    """Makes `pypi` the default index of uv and pip, and hides the user's settings from both."""
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_", "FLAGGEMS_")) or name in ("COMPILER", "GEMS_VENDOR", "PYTHONPATH"):
            monkeypatch.delenv(name)
    for name, value in {
        "UV_DEFAULT_INDEX": pypi.url,
        "UV_OFFLINE": "1",
        "UV_NO_CONFIG": "1",
        "UV_CACHE_DIR": str(cache),
        "PIP_INDEX_URL": pypi.url,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }.items():
        monkeypatch.setenv(name, value)


def origins(environment, *modules):
    code = "".join(f"import {module}; print({module}.ORIGIN);" for module in modules)
    return subprocess.check_output([environment.python, "-c", code], text=True).splitlines()


def versions(environment):
    return {name: found.version for name, found in distributions(environment.site).items()}


def snapshot(environment):
    """Every folder, file and link, but for bytecode and installers' empty locks."""
    return {
        str(path.relative_to(environment.prefix)): path.is_file()
        and not path.is_symlink()
        and path.read_bytes()
        for path in environment.prefix.rglob("*")
        if "__pycache__" not in path.parts and not path.name.endswith(".lock")
    }
