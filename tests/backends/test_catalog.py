import re
import subprocess
import sys
from pathlib import Path

import pytest

from flag_gems.backends import ConfigError, named_target, read_yaml, target_names
from flag_gems.backends.catalog import catalog
from tools.backend_table import PAGE, updated

ROOT = Path(__file__).parents[2]


def test_the_top_level_file_is_the_packages():
    assert (ROOT / "backends.yaml").samefile(ROOT / "src/flag_gems/backends.yaml")


def test_the_table_in_the_docs_is_current():
    page = PAGE.read_text(encoding="utf-8")
    assert updated(page) == page, "run python tools/backend_table.py"


def test_the_examples_in_the_docs_load(own_file):
    examples = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    own_file(examples[0])
    assert catalog().backend("acme-sdk1").targets == ("acme1",)


def test_importing_reads_no_yaml_and_loads_no_torch():
    code = """
import sys
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
import flag_gems.backends, flag_gems.cli.main, flag_gems.cli.setup
assert not [path for path in opened if path.endswith(".yaml")]
flag_gems.backends.named_target("sm_90")
assert [path for path in opened if path.endswith(".yaml")]
assert not {"torch", "triton"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_flagtree_is_offered_for_three_vendors():
    backends = catalog().backends.values()
    assert len(backends) == 17
    assert {b.vendor for b in backends if "flagtree" in b.compilers} == {"nvidia", "ascend", "mthreads"}


def test_no_backend_claims_more_than_it_has_passed():
    claims = {b.name: b.verified for b in catalog().backends.values() if b.verified != "configuration"}
    compiled = dict.fromkeys(("nvidia-cuda128", "nvidia-cuda133", "amd-rocm", "ascend-cann850"), "compiled")
    assert claims == compiled | {"cpu-interpreter": "interpreter"}


def test_a_target_inherits_what_it_does_not_state():
    hopper = named_target("sm_90")
    assert (hopper.compiler, hopper.arch, hopper.max_block, hopper.descriptors) == ("cuda", 90, 16384, True)
    assert named_target("ascend910b").arch == "Ascend910B4"


def capabilities(target):
    return {name for name, value in vars(target).items() if value is True} - {"descriptors"}


COMPILES_ALL = {"broadcasts_addresses", "compiles_edge_loops"}
HOPPER = {"has_async_copy", "has_warpgroups", *COMPILES_ALL}


@pytest.mark.parametrize(
    ("entry", "wanted"),
    [
        ("extends: cautious, tiles: hopper", HOPPER),
        ("extends: sm_90, tiles: compact", COMPILES_ALL),
        ("extends: sm_100, tiles: ampere", {"has_async_copy", *COMPILES_ALL}),
        ("extends: sm_90, arch: 103", {"has_tensor_memory", *HOPPER}),
        ("extends: sm_100, arch: 90", HOPPER),
        ("extends: sm_120", COMPILES_ALL),
        ("extends: ascend910b", {"has_vector_buffer"}),
        ("extends: ascend910b, tiles: interpreter", {"sizes_tiles_per_call", *COMPILES_ALL}),
        ("extends: ascend910b, broadcasts_addresses: true", {"has_vector_buffer", "broadcasts_addresses"}),
        ("extends: sm_86, has_async_copy: true", {"has_async_copy", *COMPILES_ALL}),
        ("extends: sm_80, tiles: hopper, has_warpgroups: false", HOPPER - {"has_warpgroups"}),
    ],
)
def test_capabilities_follow_the_tiles_unless_they_are_stated(entry, wanted, own_file):
    own_file(f"format: 1\ntargets:\n  mine: {{{entry}}}\n  child: {{extends: mine}}\n")
    assert capabilities(named_target("mine")) == capabilities(named_target("child")) == wanted


def test_an_unknown_target_suggests_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'sm_90'"):
        named_target("sm90")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "  \r\n\r\n").encode(),
        lambda text: (
            f"---\n# Mine\n{text.rstrip()}".replace("3.10", "[3.10]").replace("Acme ", "Acme\xa0").encode()
        ),
    ],
    ids=["clean", "BOM", "UTF-16", "CRLF and blanks", "by hand"],
)
def test_a_vendor_is_added_by_a_file_however_it_is_saved(save, acme, own_file):
    own_file(save(acme))
    backend = catalog().backend("acme-sdk1")
    assert (backend.python, backend.hardware) == (("3.10",), "Acme Größe 1")
    assert backend.variables == {"ACME_MODE": "off", "ACME_MASK": "010"}
    assert backend.signs.command == ("acme-smi", "--list")
    assert (backend.light_ops, backend.stock_triton, backend.verified) == (True, False, "configuration")
    assert named_target("acme1").max_block == 2048
    assert "sm_90" in target_names()


def test_a_built_in_entry_can_be_changed_in_part(own_file):
    own_file("format: 1\nbackends:\n  ascend-cann850:\n    extends: ascend-cann850\n    source: /my/env.sh\n")
    backend = catalog().backend("ascend-cann850")
    assert (backend.source, backend.device) == (("/my/env.sh",), "npu")
    assert len(catalog().backends) == 17


def test_a_changed_target_still_matches_only_its_own_chip(own_file):
    own_file("format: 1\ntargets:\n  sm_75:\n    extends: sm_75\n    max_block: 4096\n")
    assert catalog().device_patterns["sm_75"] == r"sm_[1-7]\d$"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1\n", "", "format: is required"),
        ("format: 1", "format: 2", "format: is 2, and flag_gems"),
        ("backends:", "backend:", "backend: unknown key; did you mean 'backends'"),
        ("    plugin:", "    plugins:", "backends.acme-sdk1.plugins: unknown key; did you mean 'plugin'"),
        ("    device: acme\n", "", "backends.acme-sdk1.device: is required"),
        ("device: acme", "device: [a, b]", "backends.acme-sdk1.device: expected text, found a list"),
        (
            "    device: acme",
            "    device: acme\n    device: b",
            "line 12: the key 'device' is already on line 11",
        ),
        ("    device:", "\tdevice:", "indent with spaces, not tabs"),
        ("device: acme", "device: acme\u00a0", "device: 'acme\\xa0' holds a line break or an invisible"),
        ("device: acme", "device: “acme”", "device: expected a name"),
        ("format: 1", "format:\u00a01", "the file holds no-break spaces"),
        ("extends: cautious", "extends: CAUTIOUS", "did you mean 'cautious'"),
        ("3.10", "3.1", "python: expected a version such as 3.12"),
        ("3.10", "3.10, 3.11", "write several as [a, b]"),
        ("PrivateUse1", "privateuse1", "did you mean 'PrivateUse1'"),
        ("[acme1]", "[acme2]", "targets: 'acme2' is not known"),
        ("extends: cautious", "extends: acme1", "targets.acme1.extends: 'acme1' is not known"),
        ("2048", "2,048", "targets.acme1.max_block: expected a whole number"),
        ("2048", "2000", "max_block: expected a power of two"),
        ("+cpu: vendor", "+cpu: vender", "packages.torch==2.10.0+cpu: 'vender' is not known"),
        ("torch==2.10.0+cpu:", "torch=2.10.0:", "packages.torch=2.10.0: is not a requirement"),
        (
            "torch==2.10.0+cpu: vendor",
            "- torch==2.10.0",
            "packages: expected `key: value` lines, found a list",
        ),
        ("torch==2.10.0+cpu:", "numpy:", "packages: must name torch"),
        ("      triton:", "      tvm:", "compilers.tvm: unknown key"),
        ("ACME_MODE:", "A;B:", "variables.A;B: is not the name of an environment variable"),
        ("ACME_MODE: off", "PATH: /acme/bin:$PATH", "variables.PATH: $PATH is not expanded"),
        ("command: acme-smi --list", "device_name: (", "detect.device_name: '(' is not a regular expression"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_cause(old, new, message, acme, own_file):
    assert old in acme
    path = own_file(acme.replace(old, new))
    with pytest.raises(ConfigError) as error:
        catalog()
    assert str(error.value).startswith(f"{path}: ")
    assert message in str(error.value)


def test_a_legacy_encoding_is_named(acme, own_file):
    with pytest.raises(ConfigError, match="save the file as UTF-8"):
        read_yaml(own_file(acme.encode("cp1252")))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot be read: No such file"):
        read_yaml(tmp_path / "absent.yaml")


def test_scalars_stay_as_typed_and_merges_work(own_file):
    path = own_file("a: &a {x: 3.10, y: no, z: }\nb: {<<: *a, x: 1e3}\n")
    assert read_yaml(path)["b"] == {"x": "1e3", "y": "no", "z": None}
