import pytest

import flag_gems
from flag_gems.backends import ConfigError

pytestmark = pytest.mark.filterwarnings("error")

SDPA = "scaled_dot_product_attention"
MM = ["mm", "mm.dtype", "mm.dtype_out", "mm.out"]


def included(selection):
    with flag_gems.use_gems(include=selection):
        return flag_gems.all_registered_keys()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mm", MM),
        ("mm.out", ["mm.out"]),
        ("aten::mm", MM),
        ("aten.mm.default", ["mm"]),
        ("addmm_out", ["addmm.out"]),
        ("attention", [SDPA]),
        (SDPA, [SDPA]),
        ("_flash_attention_forward", [SDPA]),
        ("_fused_rms_norm", ["rms_norm"]),
        ("true_divide", ["div.Tensor"]),
        ("sum_dim", ["sum.dim_IntList"]),
        ("add.Tensor", ["add.Tensor"]),
        ("linalg_svd", []),
        ("silu_and_mul", []),
    ],
)
def test_our_names_atens_and_flaggems_are_understood(name, keys):
    assert included([name]) == included((name,)) == included({name}) == included(name) == keys


@pytest.mark.parametrize(
    ("typo", "nearest"), [("rmsnorm", "rms_norm"), ("atention", "attention"), ("MM", "mm")]
)
def test_an_unknown_name_warns_with_the_nearest(typo, nearest):
    with pytest.warns(UserWarning, match=f"'{typo}'; did you mean '{nearest}'") as caught:
        assert included([typo, "bmm.out"]) == ["bmm.out"]
    assert caught[0].filename == __file__


def test_default_selects_everything_and_excludes_nothing():
    flag_gems.enable(unused="default")
    assert included("default") == flag_gems.all_registered_keys() != []


def test_an_empty_include_enables_nothing():
    flag_gems.only_enable(include=[])
    assert flag_gems.all_registered_ops() == []
    with pytest.warns(UserWarning, match="enables nothing"):
        flag_gems.only_enable()


@pytest.mark.parametrize(
    "content",
    [
        b"- mm.out\n- rms_norm\n",
        b"format: 1\ninclude: [mm.out, rms_norm]\nexclude: [bmm]\n",
        b"\xef\xbb\xbf# mine\r\ninclude:\r\n  - mm.out  \r\n  - 'rms_norm'\r\nexclude:\r\n",
        "include: [mm.out, rms_norm]".encode("utf-16"),
    ],
    ids=["list", "format 1", "windows", "utf-16"],
)
def test_a_yaml_file_reads_as_people_save_it(tmp_path, content):
    (file := tmp_path / "ops.yaml").write_bytes(content)
    assert included(file) == included(str(file)) == ["mm.out", "rms_norm"]


def test_unused_reads_the_exclude_list(tmp_path):
    (file := tmp_path / "ops.yaml").write_text("include: [mm]\nexclude: [bmm]\n")
    flag_gems.enable(unused=file)
    assert {"mm", "bmm"} & set(flag_gems.all_registered_ops()) == {"mm"}
    file.write_text("include: [mm]\n")
    with pytest.warns(UserWarning, match="has no exclude: list"):
        flag_gems.enable(unused=file)
    file.write_text("")
    with pytest.warns(UserWarning, match="is empty"):
        flag_gems.enable(unused=file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("includes: [mm]", "includes: unknown key"),
        ("include: mm, bmm", "include: expected a list"),
        ("include:\n- mm: yes", "include: expected an op name"),
        ("mm\nbmm", "the top level: expected a list"),
        ("format: 2\ninclude: [mm]", "format: is 2, and flag_gems"),
        ("include: [mm", "line 1"),
        (None, "cannot be read"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_cause(tmp_path, content, message):
    file = tmp_path / "ops.yaml"
    if content:
        file.write_text(content)
    with pytest.raises(ConfigError, match=f"ops.yaml: {message}"):
        included(file)
