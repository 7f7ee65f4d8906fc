import json
import os
import sys
from pathlib import Path

import pytest

import flag_gems
from flag_gems.cli.main import main
from flag_gems.dispatch.cpp import layer
from flag_gems.ops.baselines import BASELINES
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import engine
from flag_gems.runtime.packs import discovery, loading
from flag_gems.templates.forms import form
from tests.cpp.conftest import built, on_stand_in  # noqa: F401


class Bench:
    """A scratch folder in which `flaggems` runs in this process, each time as if in a new one."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys
        self._ops, self._baselines = dict(OPS), dict(BASELINES)

    def forget_packs(self):
        flag_gems.disable()
        layer._engines.clear()
        for table, before in ((OPS, self._ops), (BASELINES, self._baselines), (loading.DECLARATIONS, {})):
            table.clear()
            table.update(before)
        for op in OPS.values():
            op.providers[:] = [provider for provider in op.providers if not provider.from_pack]
            op.counter.providers.clear()
            op.counter.passed_over.clear()
        for name in [name for name in sys.modules if name.startswith(("flaggems_", "sample_pack"))]:
            del sys.modules[name]
        for cached in (discovery.found_packs, form, layer._aten_entrance):
            cached.cache_clear()
        engine.current_engine().adopt(engine.current_engine().evidence)

    def load(self, *folders):
        """Starts afresh, with these folders as the path."""
        self.forget_packs()
        self._monkeypatch.setenv(discovery.PATH_VARIABLE, os.pathsep.join(map(str, folders)))
        loading.load_packs()

    def run(self, *words, code=0, fresh=True):
        if fresh:
            self.forget_packs()
        self._capsys.readouterr()
        returned = main(list(map(str, words)))
        self.out, self.err = self._capsys.readouterr()
        assert returned == code, self.out + self.err
        return self.out

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options))

    def new(self, name, kind="pointwise", *options, **edits):
        """`kernels=(old, new, ...)` edits kernels.py. Returns the package's folder."""
        folder = Path(self.json("new-op", name, "--kind", kind, *options)["folder"])
        (package,) = folder.glob("flaggems_*")
        for stem, pairs in edits.items():
            self.edit(package / f"{stem}.py", *pairs)
        return package

    @staticmethod
    def edit(path, *pairs):
        text = path.read_text()
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        path.write_text(text)

    def pretend_installed(self, *packages):
        """Puts each on `sys.path` with an entry point, as pip would."""
        for package in packages:
            name, record = package.name.removeprefix("flaggems_"), Path(f"{package}-1.0.dist-info")
            record.mkdir()
            (record / "METADATA").write_text(f"Name: {package.name}\nVersion: 1.0\n")
            (record / "entry_points.txt").write_text(f"[flag_gems.packs]\n{name} = {package.name}\n")
            self._monkeypatch.syspath_prepend(package.parent.resolve())


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # An edit within a second would go unseen.
    monkeypatch.delenv(discovery.PATH_VARIABLE, raising=False)
    monkeypatch.setenv("FLAGGEMS_PACK_PRIORITY_FILE", str(tmp_path / "etc/priority.yaml"))
    bench = Bench(monkeypatch, capsys)
    yield bench
    sys.modules["flag_gems"].disable()
    bench.forget_packs()
