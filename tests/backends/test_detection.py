"""Detection against stand-ins for torch and for vendors' commands."""

import importlib.machinery
import sys
import types
import warnings
from types import SimpleNamespace

import pytest

from flag_gems.backends import DetectionError, active_backend, backend, device_target
from flag_gems.backends.catalog import catalog
from flag_gems.backends.detection import detect, detect_hardware

DRIVER_DOWN = "NVIDIA-SMI has failed because it could not communicate with the driver"


def device(name="", available=True, **properties):
    def get_device_name(index):
        assert name, "asking for the name starts CUDA"
        return name

    return SimpleNamespace(
        is_available=lambda: available,
        get_device_name=get_device_name,
        get_device_properties=lambda index: SimpleNamespace(name=name, **properties),
    )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine from its commands, its installed packages and what its torch holds."""

    def make(commands=(), modules=(), installed=None, version="2.11.0", hip=None, cuda=None, **attributes):
        for name in ("torch", "triton", *modules):
            module = types.ModuleType(name)
            module.__spec__ = importlib.machinery.ModuleSpec(name, None)
            monkeypatch.setitem(sys.modules, name, module)
        vars(sys.modules["torch"]).update(
            attributes,
            __version__=version,
            version=SimpleNamespace(hip=hip),
            cuda=cuda or device(available=False),
        )
        versions = {"torch": version} | (installed or {})

        def version_of(name):
            if name not in versions:
                raise backend.importlib.metadata.PackageNotFoundError(name)
            return versions[name]

        monkeypatch.setattr(backend.importlib.metadata, "version", version_of)
        for command, body in (
            commands if isinstance(commands, dict) else dict.fromkeys(commands, "")
        ).items():
            (tmp_path / command).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / command).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return make


# Each fork also gets nvidia-smi and a working torch.cuda, as some of them imitate both.
LIKE_NVIDIA = {"commands": ["nvidia-smi"], "cuda": device("NVIDIA A100")}


@pytest.mark.parametrize(
    ("expected", "facts"),
    [
        ("cpu-interpreter", {}),
        ("cpu-interpreter", {"hip": "7.2"}),
        ("nvidia-cuda133", {"commands": ["nvidia-smi"], "cuda": device()}),
        ("nvidia-cuda128", {"cuda": device("Tesla T4"), "version": "2.10.0+cu128"}),
        (
            "nvidia-cuda133",
            {"commands": ["nvidia-smi", "rocm-smi", "xpu-smi"], "cuda": device("NVIDIA H100")},
        ),
        ("amd-rocm", LIKE_NVIDIA | {"hip": "7.2"}),
        ("hygon-dtk2604", LIKE_NVIDIA | {"hip": "6.3", "__hcu_version__": "1"}),
        ("metax-maca3810", LIKE_NVIDIA | {"version": "2.10.0+metax3.8.1.0"}),
        ("metax-maca3720", LIKE_NVIDIA | {"version": "2.8.0+metax3.7.2.0"}),
        ("metax-maca3810", {"commands": ["mx-smi"], "cuda": device("C500")}),
        ("iluvatar-corex450", LIKE_NVIDIA | {"corex": True}),
        ("kunlunxin-xre5371", LIKE_NVIDIA | {"installed": {"xmlir": "1.0.0.1"}}),
        ("biren-br2xx", LIKE_NVIDIA | {"modules": ["torch_supa"]}),
        ("ascend-cann850", {"modules": ["torch_npu"], "npu": device(), "version": "2.9.0+cpu"}),
        ("ascend-cann900", {"modules": ["torch_npu"], "npu": device(), "version": "2.10.0+cpu"}),
        ("mthreads-musa520", {"modules": ["torch_musa"], "musa": device()}),
        ("enflame-tops1910", {"modules": ["torch_gcu"], "gcu": device()}),
        ("cambricon-neuware443", {"modules": ["torch_mlu"], "mlu": device(), "version": "2.7.1+cpu"}),
    ],
)
def test_vendors_are_told_apart(expected, facts, machine):
    machine(**facts)
    assert detect().backend.name == expected


def test_torch_cuda_alone_does_not_mean_nvidia(machine):
    machine(cuda=device("Mystery X1"))
    with pytest.raises(DetectionError, match="'Mystery X1', which no backend describes"):
        detect()


def test_a_vendor_from_the_users_file_is_detected(machine, acme, own_file):
    own_file(acme)
    machine(modules=["torch_acme"], acme=device(multi_processor_count=12))
    found = detect()
    assert (found.backend.name, found.reason) == ("acme-sdk1", "torch_acme is installed")
    target = device_target(found.backend, 0)
    assert (target.name, target.max_block, target.processors) == ("acme1", 2048, 12)


def test_a_broken_driver_is_reported(machine):
    machine(commands={"nvidia-smi": f"echo {DRIVER_DOWN}; exit 9"})
    for find in (detect, detect_hardware):
        with pytest.raises(DetectionError, match=DRIVER_DOWN):
            find()


def test_torchs_own_reason_for_having_no_device_is_passed_on(machine):
    machine(
        commands=["nvidia-smi"],
        cuda=SimpleNamespace(is_available=lambda: warnings.warn("too old", stacklevel=1)),
    )
    with pytest.raises(DetectionError, match=r"too old.*GEMS_VENDOR=cpu"):
        detect()


def test_a_plugin_that_does_not_import_is_reported(machine, tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise OSError('libhccl.so: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    machine()
    with pytest.raises(DetectionError, match=r"ascend.*libhccl\.so"):
        detect()


def test_hardware_without_its_torch_is_reported(machine):
    machine(commands=["npu-smi"])
    with pytest.raises(DetectionError, match=r"torch_npu is not installed.*flaggems-setup"):
        detect()


@pytest.mark.parametrize("mask", ["", "-1"])
def test_hiding_every_device_selects_the_interpreter(mask, machine, monkeypatch):
    machine(commands=["nvidia-smi"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert detect().backend.interpreted


@pytest.mark.parametrize("variable", ["GEMS_VENDOR", "FLAGGEMS_VENDOR"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [("cpu", "cpu-interpreter"), (" Hygon", "hygon-dtk2604"), ("metax-maca3720", "metax-maca3720")],
)
def test_the_variable_overrides_detection(variable, value, expected, machine, monkeypatch):
    machine(commands={"nvidia-smi": "exit 9"})
    monkeypatch.setenv(variable, value)
    assert detect().backend.name == detect_hardware().backend.name == expected


def test_a_misspelt_vendor_is_an_error(monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", "nvida")
    with pytest.raises(DetectionError, match="GEMS_VENDOR=nvida names no vendor; did you mean 'nvidia'"):
        detect()


@pytest.mark.parametrize(
    ("installed", "stock"), [({"triton": "3.6.0"}, True), ({"flagtree": "0.7.0"}, False)]
)
def test_flagtree_counts_as_a_fork(installed, stock, machine):
    machine(**LIKE_NVIDIA, installed=installed)
    assert active_backend.__wrapped__().stock_triton is stock


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ({}, "cpu-interpreter"),
        ({"nvidia-smi": "echo Driver Version: 570.86  CUDA Version: 12.8"}, "nvidia-cuda128"),
        ({"nvidia-smi": "echo Driver Version: 580.65  CUDA Version: 13.0"}, "nvidia-cuda133"),
        ({"nvidia-smi": "echo CUDA Version: 13.0", "rocm-smi": "exit 1"}, "nvidia-cuda133"),
        ({"rocm-smi": "", "hy-smi": ""}, "hygon-dtk2604"),
    ],
)
def test_the_backend_to_install_follows_the_vendors_command(commands, expected, machine):
    machine(commands=commands)
    assert detect_hardware().backend.name == expected


def test_an_sdk_version_is_never_guessed(machine):
    machine(commands=["npu-smi"])
    with pytest.raises(DetectionError, match=r"ascend-cann900 .*ascend-cann850"):
        detect_hardware()


@pytest.mark.parametrize(
    ("arch", "tiles", "bf16", "fp8", "descriptors"),
    [
        (70, "compact", False, False, False),
        (75, "compact", False, False, False),
        (80, "ampere", True, False, False),
        (86, "compact", True, False, False),
        (89, "compact", True, True, False),
        (90, "hopper", True, True, True),
        (103, "hopper", True, True, True),
        (121, "compact", True, True, False),
    ],
)
def test_an_nvidia_device_gets_its_own_limits(arch, tiles, bf16, fp8, descriptors, machine):
    limits = {
        "multi_processor_count": 7,
        "shared_memory_per_block_optin": 9000,
        "shared_memory_per_block": 48,
    }
    machine(cuda=device("NVIDIA", major=arch // 10, minor=arch % 10, gcnArchName="NVIDIA", **limits))
    target = device_target(catalog().backend("nvidia-cuda133"), 0)
    assert (target.arch, target.processors, target.shared_memory) == (arch, 7, 9000)
    assert (target.tiles, target.descriptors) == (tiles, descriptors)
    assert ("bfloat16" in target.dtypes, "float8_e4m3fn" in target.dtypes) == (bf16, fp8)


@pytest.mark.parametrize(
    ("backend", "gfx", "expected"),
    [
        ("amd-rocm", "gfx942:sramecc+:xnack-", "gfx942"),
        ("amd-rocm", "gfx1100", "cautious"),
        ("metax-maca3810", "", "cautious"),
    ],
)
def test_a_reported_capability_does_not_make_a_device_a_hopper(backend, gfx, expected, machine):
    machine(cuda=device("GPU", major=9, minor=0, gcnArchName=gfx, warp_size=64))
    target = device_target(catalog().backend(backend), 0)
    assert (target.name, target.warp_size, target.descriptors) == (expected, 64, False)
