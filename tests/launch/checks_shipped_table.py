"""Scripts under plain `enable()` on a stand-in that has the H100's name, and no table of the user's."""

import io

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import flag_gems
from flag_gems.runtime import tuning
from flag_gems.runtime.engine import using_engine
from tests.launch.reference import empty, fresh_engine
from tests.launch.stand_in import recording

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="the table was measured on torch 2.11")


@pytest.fixture(autouse=True)
def enabled():
    with using_engine(fresh_engine()):
        flag_gems.enable()
        yield


def kernels_of_a_step(layer, rows, width):
    layer = layer.to(torch.bfloat16)
    with recording() as launches:
        y = layer(empty(rows, width).requires_grad_())
        y.backward(y.detach())
    torch.optim.SGD(layer.parameters()).step()
    return [launch.kernel for launch in launches]


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, device="cuda")


def has_python_kernel(overload):
    kernels = torch._C._dispatch_dump(f"aten::{overload}").splitlines()
    return any(line.startswith("CUDA:") and "dispatch/aten.py" in line for line in kernels)


@pytest.mark.parametrize("rows", [16384, 24000])
@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_a_large_norm_runs_on_our_kernels(norm, rows):
    assert kernels_of_a_step(norm(4096, device="cuda"), rows, 4096)[:2] == ["norm", "norm_backward"]


def test_gpt_2s_head_runs_on_our_kernels_step_after_step():
    head = linear(768, 50257)
    for tokens in (8192, 8192, 8192, 4096):
        assert kernels_of_a_step(head, tokens, 768).count("gemm") == 3


@pytest.mark.skipif(torch.__version__ != "2.11.0+cu130", reason="a narrow margin holds only as measured")
def test_llamas_causal_attention_runs_on_the_hopper_form(monkeypatch):
    (libraries,) = {
        tuple(entry.libraries.items())
        for entry in tuning.read_tables(torch.cuda.get_device_name())[0].ops["attention"].values()
    }
    monkeypatch.setattr(tuning, "libraries", lambda: dict(libraries))  # cuDNN does not start on the stand-in.
    q, k = (empty(2, 2048, heads, 128).requires_grad_().transpose(1, 2) for heads in (32, 8))
    with recording() as launches:
        out = nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        out.backward(out.detach())
    assert {"hopper_attention", "hopper_attention_backward"} <= {launch.kernel for launch in launches}


def test_a_script_with_only_plain_matmuls_gets_pytorchs_own_kernel_back():
    head = linear(768, 50304)
    assert not kernels_of_a_step(head, 8192, 768) and has_python_kernel("mm")
    assert not kernels_of_a_step(head, 8192, 768) and not has_python_kernel("mm")


def test_a_measured_tie_stays_with_pytorch_and_the_report_names_the_table():
    assert not kernels_of_a_step(linear(4096, 4096), 4096, 4096)
    is_as_measured = torch.__version__ == "2.11.0+cu130" and tuning.base_triton() == "3.6"
    reason = "measured no faster than PyTorch's kernel" if is_as_measured else "not measured"
    assert flag_gems.stats()["mm"].reasons == {reason: 3}
    flag_gems.report(text := io.StringIO())
    assert "on NVIDIA H100 80GB HBM3 count as measured" in text.getvalue()


def test_a_compiler_still_gets_to_fuse_rms_norm_itself():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return graph

    norm = nn.RMSNorm(4096, device="cuda", dtype=torch.bfloat16)
    torch.compile(norm, backend=aot_autograd(fw_compiler=keep))(empty(16384, 4096))
    assert len(graphs) == 1 and "flag_gems" not in graphs[0]
