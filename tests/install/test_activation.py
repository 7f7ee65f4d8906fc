import subprocess
from dataclasses import replace

import pytest

from flag_gems.backends.catalog import load_catalog
from flag_gems.install.environment import RequestError, block, with_block
from tests.install.local_index import make_venv

BACKENDS = load_catalog().backends
HOSTILE = """a b'c"d $HOME `touch ran` $(touch ran) ;&|*?[x] \\ # é"""


def activated(script, *names, cwd, times=1):
    lines = ["set -eu", *[script] * times, *(f'printf "%s\\n" "${name}"' for name in names)]
    done = subprocess.run(
        ["bash", "-c", "\n".join(lines)],
        cwd=cwd,
        env={"PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr


def test_shell_characters_stay_text(tmp_path):
    prefix = tmp_path / HOSTILE
    prefix.mkdir()
    (prefix / "env.sh").write_text("SOURCED=yes")
    backend = replace(
        BACKENDS["cpu-interpreter"],
        source=("{venv}/env.sh", f"/missing/{HOSTILE}"),
        variables={"SDK": HOSTILE},
        prepend={"LIBS": (HOSTILE, "{venv}/lib")},
    )

    values, errors = activated(block(backend, prefix), "SOURCED", "SDK", "LIBS", cwd=tmp_path)

    assert values == ["yes", HOSTILE, f"{HOSTILE}:{prefix}/lib"]
    assert f"/missing/{HOSTILE} is missing" in errors
    assert not (tmp_path / "ran").exists()


def test_activating_twice_adds_a_folder_once_and_no_empty_element(tmp_path):
    script = block(BACKENDS["mthreads-musa520"], tmp_path)
    (libraries, path), _ = activated(script, "LD_LIBRARY_PATH", "PATH", cwd=tmp_path, times=2)
    assert libraries == f"/usr/local/musa/lib:{tmp_path}/lib"
    assert path.split(":").count("/usr/local/musa/bin") == 1
    assert path.split(":")[0] == f"{tmp_path}/bin"


def test_a_rerun_replaces_the_block_and_keeps_the_users_lines(tmp_path):
    script = make_venv(tmp_path).activation_script
    original = script.read_bytes() + b"# caf\xe9\r\n"
    script.write_bytes(original)
    first, second = (block(BACKENDS[name], tmp_path) for name in ("metax-maca3810", "hygon-dtk2604"))
    script.write_text(with_block(script, first) + "export MINE=1", errors="surrogateescape")

    assert with_block(script, second).encode(errors="surrogateescape") == (
        original + second.encode() + b"export MINE=1"
    )
    assert with_block(script, "").encode(errors="surrogateescape") == original + b"export MINE=1"


def test_a_block_without_its_end_is_refused(tmp_path):
    script = tmp_path / "activate"
    script.write_text("# >>> flag_gems >>>\nexport MINE=1\n")
    with pytest.raises(RequestError, match="Delete what is left"):
        with_block(script, "")


def test_conda_gets_the_block_in_its_own_hook_folder(tmp_path):
    environment = make_venv(tmp_path)
    (tmp_path / "conda-meta").mkdir()
    assert environment.activation_script == tmp_path / "etc/conda/activate.d/flag_gems.sh"
