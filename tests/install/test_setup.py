import shutil
import socket
import subprocess
from dataclasses import replace

import filelock
import pytest

from flag_gems.install import transaction
from flag_gems.install.environment import InstallError, RequestError, UndoError
from tests.install.local_index import Index, make_venv, origins, snapshot, versions

NVIDIA = "nvidia-cuda133"


@pytest.fixture
def environment(tmp_path, pypi, vendor):
    pypi.add("torch", "2.11.0", ["triton==3.6.0", "sympy>=1", "cudnn-cu13"], script="torchrun")
    pypi.add("torch", "2.10.0", ["triton==3.6.0", "sympy<1", "cudnn-cu12"], files={"torch/old/a.py": ""})
    pypi.add("sympy", "1.0")
    pypi.add("sympy", "0.9")
    for cuda in ("cu12", "cu13"):
        pypi.add(f"cudnn-{cuda}", "9.0", files={"nvidia/libcudnn.so.9": cuda})
    pypi.add_compiler("triton", "3.6.0")
    vendor.add_compiler("flagtree", "0.7.0")
    return make_venv(tmp_path / "a venv", "3.12")


@pytest.fixture
def ascend(environment, pypi, vendor):
    vendor.add("torch", "2.10.0+cpu")
    vendor.add("torch-npu", "2.10.0", ["torch==2.10.0"])
    vendor.add_compiler("triton", "3.5.0")
    vendor.add_compiler("triton-ascend", "3.2.1")
    for name in ("decorator", "attrs", "psutil"):
        pypi.add(name, "1.0")
    return replace(environment, version="3.11")


def uv(environment, *arguments):
    subprocess.run(["uv", "pip", *arguments, "--quiet", "--python", environment.python], check=True)


def compiler_backends(environment):
    return sorted(path.stem for path in (environment.site / "triton/backends").glob("*.py"))


@pytest.mark.parametrize("pip", ["uv pip", "pip"])
def test_a_switch_leaves_one_compiler(pip, install, environment):
    install(environment, NVIDIA, "triton", pip)
    assert subprocess.call([environment.prefix / "bin/torchrun"]) == 0
    (environment.site / "triton/backends/unowned.py").touch()

    outcome = install(environment, NVIDIA, "flagtree", pip)

    assert outcome.versions == {"torch": "2.11.0", "flagtree": "0.7.0"}
    assert versions(environment).keys() == {"torch", "flagtree", "sympy", "cudnn-cu13"}
    assert origins(environment, "triton") == ["vendor flagtree 0.7.0"]
    assert compiler_backends(environment) == ["flagtree"]


def test_switching_there_and_back_restores_every_file(install, environment):
    install(environment, NVIDIA, "triton")
    before = snapshot(environment)
    install(environment, NVIDIA, "flagtree")
    install(environment, "nvidia-cuda128", "triton")
    assert versions(environment) == {
        "torch": "2.10.0",
        "triton": "3.6.0",
        "sympy": "0.9",
        "cudnn-cu12": "9.0",
    }

    install(environment, NVIDIA, "triton")

    assert (environment.site / "nvidia/libcudnn.so.9").read_text() == "cu13"
    assert snapshot(environment).keys() == before.keys()
    assert origins(environment, "torch", "sympy") == ["pypi torch 2.11.0", "pypi sympy 1.0"]


def test_what_is_installed_can_be_uninstalled_as_usual(install, environment):
    before = snapshot(environment).keys()
    install(environment, NVIDIA, "triton")
    uv(environment, "uninstall", *versions(environment))
    assert snapshot(environment).keys() - before == {"flaggems-setup.json"}


def test_a_second_run_needs_no_index_and_changes_nothing(install, environment, pypi, vendor):
    assert install(environment, NVIDIA).changed
    before = snapshot(environment)
    shutil.rmtree(pypi.folder)
    shutil.rmtree(vendor.folder)

    assert not install(environment, NVIDIA, pip="false").changed
    assert snapshot(environment) == before


@pytest.mark.parametrize(
    "damage",
    [
        [("install", "triton")],
        [("install", "triton"), ("uninstall", "triton")],
        [("uninstall", "sympy")],
        [("install", "--no-deps", "torch==2.10.0")],
    ],
    ids=["stock Triton on top", "and removed again", "a dependency removed", "another torch"],
)
def test_a_rerun_mends_what_another_install_broke(damage, install, environment):
    install(environment, NVIDIA, "flagtree")
    before = versions(environment)
    for arguments in damage:
        uv(environment, *arguments)

    assert install(environment, NVIDIA, "flagtree").changed

    assert versions(environment) == before
    assert origins(environment, "triton") == ["vendor flagtree 0.7.0"]
    assert compiler_backends(environment) == ["flagtree"]


def test_stock_triton_does_not_pass_for_a_vendors_of_the_same_version(install, environment, pypi, vendor):
    vendor.add("torch", "2.9.1+musa5.2.0")
    vendor.add("torch-musa", "2.9.1")
    vendor.add_compiler("triton", "3.6.0")
    pypi.add("mkl", "2024.0.0")
    install(environment, NVIDIA, "triton")

    install(replace(environment, version="3.10"), "mthreads-musa520", "triton")

    assert origins(environment, "triton") == ["vendor triton 3.6.0"]


def test_a_pair_of_compiler_packages_is_layered_in_order_and_kept(install, ascend):
    install(ascend, "ascend-cann900", "triton")
    assert origins(ascend, "triton") == ["vendor triton-ascend 3.2.1"]
    assert compiler_backends(ascend) == ["triton", "triton-ascend"]
    assert not install(ascend, "ascend-cann900", "triton").changed


def test_changing_vendor_removes_its_plugin_and_its_block(install, environment, ascend):
    outcome = install(ascend, "ascend-cann900", "triton")
    assert "set_env.sh" in ascend.activation_script.read_text()
    assert "torch-npu" in outcome.versions

    install(environment, NVIDIA, "triton")

    assert not {"torch-npu", "triton-ascend"} & versions(environment).keys()
    assert not (environment.site / "torch_npu").exists()
    assert "set_env.sh" not in environment.activation_script.read_text()


def test_a_dependency_on_torch_is_met_by_the_vendors(install, ascend, pypi, vendor):
    vendor.add("torch-npu", "2.10.0", ["torchvision"])
    pypi.add("torchvision", "0.25", ["torch==2.10.0", "triton"])
    pypi.add("torchvision", "0.26", ["torch==2.11.0"])

    install(ascend, "ascend-cann900", "triton")

    assert origins(ascend, "torch", "torchvision") == ["vendor torch 2.10.0+cpu", "pypi torchvision 0.25"]
    assert not {"sympy", "cudnn-cu12"} & versions(ascend).keys()
    assert origins(ascend, "triton") == ["vendor triton-ascend 3.2.1"]


def test_a_package_left_with_the_wrong_torch_is_named(install, environment, pypi):
    pypi.add("torchvision", "0.25", ["torch==2.10.0"])
    uv(environment, "install", "torchvision")
    outcome = install(environment, NVIDIA, "triton")
    assert outcome.warnings == ["torchvision 0.25 wants torch==2.10.0, and 2.11.0 is installed"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda vendor: shutil.rmtree(vendor.folder / "torch-npu"), "fetch torch-npu==2.10.0"),
        (lambda vendor: vendor.add("torch-npu", "2.10.0").write_text("cut off"), "fetch torch-npu==2.10.0"),
        (lambda vendor: vendor.add("torch-npu", "2.10.0", ["nowhere"]), "(?s)resolve.*nowhere"),
        (
            lambda vendor: vendor.add("torch", "2.10.0+cpu", files={"torch/__init__.py": "import libascend"}),
            "(?s)import the new torch.*libascend",
        ),
    ],
    ids=["missing", "truncated", "unresolvable", "does not import"],
)
def test_a_failure_halfway_leaves_the_environment_as_it_was(
    spoil, message, install, environment, ascend, vendor
):
    install(environment, NVIDIA, "flagtree")
    (environment.site / "triton/backends/unowned.py").touch()
    before = snapshot(environment)
    spoil(vendor)

    with pytest.raises(InstallError, match=message):
        install(ascend, "ascend-cann900", "triton")

    assert snapshot(environment) == before
    assert origins(environment, "torch", "triton") == ["pypi torch 2.11.0", "vendor flagtree 0.7.0"]


def fail_moves(monkeypatch, error, when):
    move, calls = shutil.move, []

    def failing(source, destination):
        calls.append(source)
        if when(len(calls)):
            raise error
        move(source, destination)

    monkeypatch.setattr(transaction.shutil, "move", failing)


@pytest.mark.parametrize(
    ("error", "raised", "moves"),
    [
        (OSError(28, "No space left on device"), InstallError, {3}),
        (OSError(28, "No space left on device"), InstallError, {25}),
        (KeyboardInterrupt(), KeyboardInterrupt, {20, 24}),
    ],
    ids=["while removing", "while placing", "interrupted, and again while undoing"],
)
def test_a_swap_that_stops_is_undone(error, raised, moves, install, environment, monkeypatch):
    install(environment, NVIDIA, "flagtree")
    before = snapshot(environment)
    fail_moves(monkeypatch, error, moves.__contains__)

    with pytest.raises(raised):
        install(environment, "nvidia-cuda128", "triton")

    assert snapshot(environment) == before


def test_the_old_files_survive_a_failed_undo_and_a_rerun_mends_it(install, environment, monkeypatch):
    install(environment, NVIDIA, "flagtree")
    with monkeypatch.context() as patch:
        fail_moves(patch, OSError(5, "Input/output error"), lambda count: count > 20)
        with pytest.raises(UndoError, match="flaggems-backup-"):
            install(environment, "nvidia-cuda128", "triton")
    kept = environment.prefix.rglob("flaggems-backup-*/*__init__.py")
    assert any("pypi torch 2.11.0" in path.read_text() for path in kept)

    install(environment, NVIDIA, "flagtree")

    assert origins(environment, "torch", "triton") == ["pypi torch 2.11.0", "vendor flagtree 0.7.0"]


@pytest.fixture
def dead_index(monkeypatch, pypi):
    monkeypatch.delenv("UV_OFFLINE")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # Never listening, so it refuses.
        yield [f"vendor=http://me:secret@127.0.0.1:{held.getsockname()[1]}/simple"]


def test_triton_stands_in_for_an_unreachable_flagtree(install, environment, dead_index, warnings):
    assert install(environment, NVIDIA, indexes=dead_index).compiler == "triton"
    assert origins(environment, "triton") == ["pypi triton 3.6.0"]
    [warning] = warnings
    assert "flagtree is out of reach, so triton is used" in warning
    assert "secret" not in warning


def test_a_compiler_that_was_asked_for_is_never_replaced(install, environment, dead_index, monkeypatch):
    monkeypatch.setenv("COMPILER", "flagtree")
    with pytest.raises(InstallError, match="--index vendor=LOCATION"):
        install(environment, NVIDIA, indexes=dead_index)
    assert versions(environment) == {}


@pytest.mark.parametrize("pip", ["uv pip", "pip"])
def test_the_users_extra_indexes_cannot_supply_a_vendors_package(
    pip, install, environment, tmp_path, monkeypatch
):
    extra = Index(tmp_path / "extra")
    wheels = extra.add_compiler("flagtree", "0.6.1").parent
    (tmp_path / "pip.conf").write_text(f"[global]\nextra-index-url = {extra.url}\nfind-links = {wheels}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_INDEX", extra.url)
    monkeypatch.setenv("UV_FIND_LINKS", str(wheels))

    with pytest.raises(InstallError, match=r"fetch flagtree==0\.6\.1"):
        install(environment, "nvidia-cuda128", "flagtree", pip)


def test_folders_of_wheels_stand_in_for_both_indexes(install, environment, pypi, vendor, tmp_path):
    settings = []
    for index in (pypi, vendor):
        folder = tmp_path / f"{index.folder.name} wheels"
        folder.mkdir()
        for wheel in index.folder.glob("*/*.whl"):
            wheel.rename(folder / wheel.name)
        settings.append(f"{index.folder.name}={folder}")

    install(environment, NVIDIA, indexes=settings)

    assert origins(environment, "triton", "sympy") == ["vendor flagtree 0.7.0", "pypi sympy 1.0"]


def test_two_installs_cannot_run_at_once(install, environment):
    with filelock.FileLock(f"{environment.work_folder}.lock"), pytest.raises(InstallError, match="Another"):
        install(environment, NVIDIA)


def test_the_systems_python_is_left_alone(install, environment):
    with pytest.raises(RequestError, match="belongs to the system"):
        install(replace(environment, managed_by_system=True), NVIDIA)


def test_the_debris_of_an_interrupted_pip_is_ignored(install, environment):
    install(environment, NVIDIA)
    for folder, metadata in (("~orch-1.0", "Name: torch\nVersion: 1.0\n"), ("empty-1.0", "")):
        (environment.site / f"{folder}.dist-info").mkdir()
        (environment.site / f"{folder}.dist-info/METADATA").write_text(metadata)
    assert not install(environment, NVIDIA).changed


def test_a_torch_whose_files_are_unknown_is_not_overwritten(install, environment):
    (environment.site / "torch-2.1.0-py3.12.egg-info").mkdir()
    with pytest.raises(RequestError, match="pip uninstall torch"):
        install(environment, NVIDIA)
