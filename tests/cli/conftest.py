import os
import subprocess

import pytest

from tests.install.local_index import PYTHON, Index, add_flag_gems, isolate, make_venv


@pytest.fixture(scope="session")
def bytecode(tmp_path_factory):
    return tmp_path_factory.mktemp("bytecode")


@pytest.fixture
def bare(tmp_path, monkeypatch, bytecode):
    """A venv with flag_gems and no torch, and the backend `acme` on a local index."""
    isolate(monkeypatch, Index(tmp_path / "pypi"), tmp_path / "cache")
    vendor = Index(tmp_path / "vendor")
    device = "import types\nacme = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)\n"
    vendor.add("torch", "2.10.0+acme", files={"torch/__init__.py": f"__version__ = '2.10.0+acme'\n{device}"})
    vendor.add_compiler("triton", "3.6.0+acme")
    (tmp_path / "acme.yaml").write_text(f"""
format: 1
backends:
  acme:
    vendor: acme
    hardware: Acme [rev b]
    python: {PYTHON}
    device: acme
    dispatch_key: PrivateUse1
    detect: {{torch_attribute: acme}}
    indexes: {{vendor: "{vendor.url}"}}
    packages: {{torch==2.10.0+acme: vendor}}
    compilers: {{triton: {{triton==3.6.0+acme: vendor}}}}
    variables: {{ACME_HOME: "{tmp_path}/acme sdk"}}
    prepend: {{PATH: ["{tmp_path}/acme sdk/bin"]}}
""")
    monkeypatch.setenv("FLAGGEMS_BACKENDS_FILE", str(tmp_path / "acme.yaml"))
    # Each test starts Python several times; sharing bytecode makes that quick.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(bytecode))
    return add_flag_gems(make_venv(tmp_path / "a venv"))


@pytest.fixture
def command(bare):
    """Runs `flaggems` or `flaggems-setup` in that venv."""

    def run(program, *arguments, activate=False, **variables):
        module = {"flaggems": "main", "flaggems-setup": "setup"}[program]
        words = [bare.python, "-c", f"from flag_gems.cli.{module} import main; exit(main())", *arguments]
        if activate:
            words = ["bash", "-c", '. "$0" && exec "$@"', bare.activation_script, *words]
        done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
