import pytest

ACME = """\
format: 1
targets:
  acme1:
    extends: cautious
    max_block: 2048
backends:
  acme-sdk1:
    vendor: acme
    hardware: Acme Größe 1
    python: 3.10
    device: acme
    dispatch_key: PrivateUse1
    plugin: torch_acme
    targets: [acme1]
    detect:
      command: acme-smi --list
    indexes:
      vendor: https://packages.acme.example/simple
    packages:
      torch==2.10.0+cpu: vendor
    compilers:
      triton:
        triton==3.6.0+acme: vendor
    variables:
      ACME_MODE: off
      ACME_MASK: 010
"""


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    for name in ("GEMS_VENDOR", "FLAGGEMS_VENDOR", "FLAGGEMS_BACKENDS_FILE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def acme():
    return ACME


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    def write(content):
        path = tmp_path / "my backends.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setenv("FLAGGEMS_BACKENDS_FILE", str(path))
        return path

    return write
