"""A PrivateUse1 device whose memory is the host's, as a vendor's plugin would add one. Run as a script,
it trains a step there under `enable()`."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU = torch.ops.aten, torch._C.DispatchKey.CPU
_setup_privateuseone_for_python_backend("toy")
allocations, vendor_calls = [], []


def empty_strided(size, stride, dtype=None, **_):
    host = torch.empty_strided(size, stride, dtype=dtype)
    allocations.append(host)
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device("toy", 0), host.untyped_storage().nbytes()
    )
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return aten.set_.source_Storage_storage_offset._op_dk(CPU, tensor, storage, 0, size, stride)


def on_host(tensor):
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype).set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def vendor_mm(a, b):
    vendor_calls.append(a.dtype)
    return torch.mm(*tree_map_only(torch.Tensor, on_host, (a, b))).to("toy")


library = torch.library.Library("aten", "IMPL", "PrivateUse1")
library.impl("empty_strided", empty_strided)
library.impl(
    "empty.memory_format",
    lambda size, dtype=None, **_: empty_strided(size, torch.empty(size).stride(), dtype),
)
library.impl("_copy_from", copy_from)
library.impl("mm", vendor_mm)
for view in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
    library.impl(view, lambda *args, view=view: view._op_dk(CPU, *args))


def step(device):
    generator = torch.Generator().manual_seed(0)
    shapes = [(6, 16), (16,), (16, 16), (1, 1, 9, 16), (1, 1, 9, 16), (1, 1, 6, 16)]
    *leaves, upstream = (
        torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes
    )
    x, weight, projection, k, v = leaves
    out = F.scaled_dot_product_attention((F.rms_norm(x, (16,), weight) @ projection)[None, None], k, v)
    return [result.detach().cpu() for result in (out, *torch.autograd.grad(out, leaves, upstream))]


def main():
    import flag_gems
    from flag_gems.backends import active_backend, device_target
    from flag_gems.runtime.engine import Engine, using_engine
    from flag_gems.runtime.interpreter_executor import InterpreterExecutor

    assert (flag_gems.device, flag_gems.vendor_name) == ("toy", "toy")
    # The toy has no compiler, so its plans go to the interpreter.
    engine = Engine(InterpreterExecutor(device_target(active_backend(), 0)), "toy")
    small = torch.ones(2, 2).to("toy")
    with using_engine(engine), torch.autograd.set_multithreading_enabled(False):
        flag_gems.enable(strict=True)
        torch.testing.assert_close(step("toy"), step("cpu"), rtol=1e-4, atol=1e-4)
        counts = {name: record.triton for name, record in flag_gems.stats().items() if record.triton}
        assert counts == {
            "attention": 1,
            "attention_backward": 1,
            "mm": 3,
            "rms_norm": 1,
            "rms_norm_backward": 1,
        }, counts
        assert not vendor_calls

        flag_gems.enable()
        assert torch.equal((small @ small).cpu(), torch.full((2, 2), 2.0))
        assert flag_gems.stats()["mm"].reasons == {"too small to hide the launch": 1}
        torch.bmm(small[None], small[None], out=torch.empty(1, 2, 2, device="toy"))
        assert flag_gems.stats()["bmm"].triton == 1, "with no kernel underneath, small calls are ours too"
        with pytest.raises(NotImplementedError, match="no kernel of its own"):
            torch.bmm(small, small, out=small)
        flag_gems.disable()
        small @ small
    assert len(vendor_calls) == 2 and flag_gems.stats()["mm"].native == 1


if __name__ == "__main__":
    main()
