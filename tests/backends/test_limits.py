import time
import zipfile

import pytest

from benchmark.run_file import RunFileError, read_run
from flag_gems.backends import ConfigError, read_yaml
from flag_gems.backends.files import MOST_BYTES, MOST_LEVELS, parse_json
from flag_gems.runtime.tuning_table import TableError, read_table
from flag_gems.toolkit.packs.installing import read_wheel


def chained(first, line, count):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {line.replace('*', f'*a{n}')}" for n in range(count))]
    )


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("[" * 1000 + "]" * 1000, "32 levels"),
        ("- " * 1000 + "x", "32 levels"),
        ("&self [*self]", "32 levels"),
        (chained("[x]", "[*]", 40), "32 levels"),
        (chained("[x]", "[*, *, *, *, *, *, *, *, *]", 9), "aliases"),
        (chained("{k: v}", "{<<: [*, *, *, *, *, *, *, *, *]}", 9), "aliases"),
        ("#" * (MOST_BYTES + 1), "16 MiB"),
    ],
    ids=["flow", "block", "cycle", "deep aliases", "wide aliases", "merges", "size"],
)
def test_yaml_past_a_limit_is_refused_at_once_by_name(text, limit, tmp_path):
    (path := tmp_path / "mine.yaml").write_text(text)
    start = time.process_time()
    with pytest.raises(ConfigError, match=rf"mine\.yaml: .*{limit}"):
        read_yaml(path)
    assert time.process_time() - start < 2


def test_what_is_within_the_limits_is_read(tmp_path):
    deepest = "[" * MOST_LEVELS + '"[[\\"["' + "]" * MOST_LEVELS
    (path := tmp_path / "mine.yaml").write_text(deepest)
    assert read_yaml(path) == parse_json(deepest)
    path.write_text("a: &a {k: v}\nb: {<<: *a, j: w}")
    assert read_yaml(path)["b"] == {"k": "v", "j": "w"}


@pytest.mark.parametrize(("read", "error"), [(read_table, TableError), (read_run, RunFileError)])
@pytest.mark.parametrize(
    ("text", "limit"), [("[" * 10**5, "32 levels"), (" " * 2**25, "16 MiB")], ids=["deep", "large"]
)
def test_json_past_a_limit_is_refused(read, error, text, limit, tmp_path):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(error, match=limit):
        read(path)


def test_a_wheel_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("flag_gems.toolkit.packs.installing.MOST_UNPACKED_BYTES", 10)
    with zipfile.ZipFile(path := tmp_path / "mine.whl", "w") as wheel:
        wheel.writestr("large", "x" * 11)
    with pytest.raises(ConfigError, match=r"mine\.whl: it unpacks to more"):
        read_wheel(path)
