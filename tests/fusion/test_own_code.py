"""A captured layer does what its Python does, or it is not captured."""

import contextlib
import functools
import gc
import itertools
import logging
import os
import random
import threading
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flag_gems
from flag_gems.fusion import account, dynamo, rewriting
from flag_gems.fusion.patterns import norm
from tests.fusion.test_patterns import Calling, unit
from tests.harness import DEVICE, Tensors, running_as

pytestmark = pytest.mark.filterwarnings("error:flag_gems turns off the fusion")


@pytest.fixture(autouse=True)
def _no_graph_of_another_test(monkeypatch):
    monkeypatch.setattr("flag_gems.fusion.discovery._captures", {})


def fusing(strict=True):
    return running_as(ops=["rms_norm", "gated", "gemm"], strict=strict)


def three_calls(make, scope):
    """Of a new layer, and then the next number of each generator."""
    torch.manual_seed(0)
    random.seed(0)
    layer, x = Calling(make()), Tensors()(4, 16, grad=True)
    with scope:
        results = [layer(x) for _ in range(3)]
    return [*results, torch.rand(1, device=DEVICE), random.random()], layer


def with_a_cached_table():
    table = functools.cache(lambda: torch.randn(16, device=DEVICE))
    return lambda x: unit(x) * table()


def with_a_generator():
    generator = random.Random(3)
    return lambda x: unit(x) * generator.random()


def with_a_torch_generator():
    generator = torch.Generator(DEVICE).manual_seed(3)
    return lambda x: unit(x) * torch.rand(16, generator=generator, device=DEVICE)


def with_an_iterator():
    scales = iter([1, 2, 3])
    return lambda x: unit(x) * next(scales)


def singular(x):
    return torch.linalg.inv(x.new_zeros(16, 16))


def catching(x):
    try:
        return unit(x) @ singular(x)
    except torch.linalg.LinAlgError:
        return unit(x)


def catching_all(x):
    try:
        return unit(x) @ singular(x)
    except KeyError:
        return x
    except:  # noqa: E722
        return unit(x)


def suppressing(x):
    with contextlib.suppress(RuntimeError):
        x = x @ singular(x)
    return unit(x)


def profiled(x):
    with torch.profiler.record_function("norm"):
        return unit(x)


@torch.compiler.assume_constant_result
def assumed_constant():
    return random.random()


@torch.compiler.allow_in_graph
def opaque(x):
    return x * random.random()


REFUSED = {
    "a cache": (with_a_cached_table, "which is cached"),
    "a generator": (with_a_generator, "random.Random"),
    "Python's generator": (lambda: lambda x: unit(x) * random.uniform(1, 2), "random.Random"),
    "torch's generator": (with_a_torch_generator, "Generator"),
    "an iterator": (with_an_iterator, "list_iterator"),
    "a handler": (lambda: catching, "catches errors"),
    "a bare handler": (lambda: catching_all, "catches errors"),
    "a context": (lambda: suppressing, "contextlib.suppress"),
    "a profiler range": (lambda: profiled, "record_function"),
    "autograd's state": (lambda: lambda x: unit(x) * (2 if x.grad_fn else 1), "grad_fn"),
    "torch's state": (lambda: lambda x: unit(x) + torch.get_num_threads(), "get_num_threads"),
    "an assumed constant": (lambda: lambda x: unit(x) * assumed_constant(), "assumed_constant"),
}


@pytest.mark.parametrize(("make", "reason"), REFUSED.values(), ids=REFUSED)
def test_what_a_graph_cannot_follow_is_refused(make, reason):
    wanted, _ = three_calls(make, contextlib.nullcontext())
    got, layer = three_calls(make, fusing())
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert reason in account.outcome_of(layer)


def test_a_function_that_tracing_does_not_enter_is_refused():
    layer = Calling(lambda x: unit(opaque(x)))
    with fusing():
        layer(Tensors()(4, 16))
    assert "whose effects we do not know" in account.outcome_of(layer)


def tidy(x, options):
    try:
        return options["scale"] * unit(x)
    except KeyError:
        return unit(x) * (3 if torch.compiler.is_dynamo_compiling() or torch.compiler.is_compiling() else 2)


def test_a_handler_of_pythons_errors_and_a_compiler_query_are_followed():
    x = Tensors()(4, 16)
    with fusing() as ran:
        torch.testing.assert_close(Calling(tidy)(x, {}), unit(x) * 2)
    assert ran.kernels == ["norm"]


def scaled(x, scale=1):
    return unit(x) * scale * int(os.getenv("NORM_SCALE", "1")) * (1 + ("NORM_TWICE" in os.environ))


class Parent(nn.Module):
    class Child(nn.Module):
        def forward(self, x):
            return scaled(x)

    def __init__(self):
        super().__init__()
        self.child = self.Child()

    def forward(self, x):
        return self.child(x) + 1


def doubled_call(self, x):
    return nn.Module._wrapped_call_impl(self, x) * 2


LATER = {
    "a variable": lambda: mock.patch.dict(os.environ, NORM_SCALE="2"),
    "a variable's presence": lambda: mock.patch.dict(os.environ, NORM_TWICE=""),
    "a default": lambda: mock.patch.object(scaled, "__defaults__", (2,)),
    "a child's __call__": lambda: mock.patch.object(Parent.Child, "__call__", doubled_call),
    "every __call__": lambda: mock.patch.object(nn.Module, "__call__", doubled_call),
    "a method of tensors": lambda: mock.patch.object(torch.Tensor, "pow", lambda x, n: x.abs()),
    "an operator of tensors": lambda: mock.patch.object(torch.Tensor, "__mul__", lambda a, b: a.mul(b) / 2),
}


@pytest.mark.parametrize("change", LATER.values(), ids=LATER)
def test_what_changes_after_the_capture_is_seen(change):
    layer, x = Parent(), Tensors()(4, 16)
    with change():
        wanted = layer(x)
    with fusing() as ran:
        plain = layer(x)
        assert ran.kernels == ["norm"] and not torch.allclose(plain, wanted)
        with change():
            torch.testing.assert_close(layer(x), wanted)
        assert torch.equal(layer(x), plain)


def test_another_threads_log_records_and_warnings_outlive_a_capture(caplog):
    def speak():
        logging.getLogger("loader").warning("a record")
        warnings.warn("a warning", stacklevel=1)

    def meanwhile(*args, rewrite=rewriting.rewritten):
        (thread := threading.Thread(target=speak)).start()
        thread.join()
        speak()  # Tracing's own.
        return rewrite(*args)

    with fusing(), mock.patch.object(rewriting, "rewritten", meanwhile), pytest.warns() as heard:
        Calling(unit)(Tensors()(4, 16))
    assert caplog.messages.count("a record") == [str(x.message) for x in heard].count("a warning") == 1


# A graph's first call.


def drawing_once_more(run):
    return lambda *args: (torch.rand(1, device=DEVICE), run(*args))[1]


PLANTED = {
    "its result 0 differs": lambda run: lambda *args: [x if x is None else x * 1.2 for x in run(*args)],
    "it draws other random numbers": drawing_once_more,
    "it raised ZeroDivisionError": lambda run: lambda *args: 1 / 0,
}


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_graph_that_differs_from_its_layer_is_dropped(fault, dtype, monkeypatch):
    def results(layer):
        outputs = [checkpoint(layer, x, use_reentrant=False) for _ in range(2)]
        return outputs, torch.autograd.grad(sum(outputs).sin().sum(), x)

    monkeypatch.setattr(norm, "_rms_norm", PLANTED[fault](norm._rms_norm))
    layer, x = Calling(lambda x: unit(x).cos()), Tensors(dtype)(4, 16, grad=True)
    wanted = results(layer)
    with fusing(strict=False) as ran, pytest.warns(match=fault) as heard:
        torch.testing.assert_close(results(layer), wanted, rtol=0, atol=0)
    assert (len(heard), ran.launches) == (1, []) and fault in account.outcome_of(layer)


def test_a_graph_that_differs_raises_under_strict(monkeypatch):
    monkeypatch.setattr(norm, "_rms_norm", drawing_once_more(norm._rms_norm))
    with fusing(), pytest.raises(flag_gems.FallbackError, match="random numbers"):
        Calling(unit)(Tensors()(4, 16))


def test_the_first_call_gives_the_bits_of_the_second_and_is_counted_once():
    layer, x = Calling(lambda x: unit(x) @ x.T), Tensors(torch.bfloat16)(8, 64)
    with fusing(), FlopCounterMode(display=False) as counter:
        first, second = layer(x), layer(x)
    assert torch.equal(first, second) and not torch.equal(first, layer(x))
    assert (flag_gems.stats()["rms_norm"].triton, counter.get_total_flops()) == (2, 2 * 2 * 8 * 8 * 64)


def test_the_first_call_writes_to_its_inputs_and_buffers_once():
    class Writing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(16))
            self.register_buffer("variance", torch.ones(16))

        def forward(self, x, total):
            total += 1
            return unit(torch.nn.functional.batch_norm(x, self.mean, self.variance, training=True))

    def results(scope):
        layer, total = Writing().to(DEVICE), torch.zeros(1, device=DEVICE)
        with scope:
            return [layer(Tensors()(4, 16), total) for _ in range(2)], layer.state_dict(), total

    torch.testing.assert_close(results(fusing()), results(contextlib.nullcontext()))
    assert flag_gems.stats()["rms_norm"].triton == 1


def test_the_first_call_holds_no_more_memory_than_the_layers_own_code():
    def peak(scope):
        with scope, torch.profiler.profile(profile_memory=True) as profile:
            layer(x).sum().backward()
        changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        return max(itertools.accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())))

    layer, x = (
        Calling(lambda x: unit(x.float()).to(x.dtype).sin()),
        Tensors(torch.bfloat16)(256, 1024, grad=True),
    )
    x.grad = torch.zeros_like(x)
    assert peak(flag_gems.use_gems(include=["rms_norm"])) <= peak(contextlib.nullcontext())
    assert flag_gems.stats()["rms_norm"].triton == 1


# Our own faults.


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (lambda: mock.patch.object(norm, "norm_in", lambda term: {}["weight"]), "KeyError: 'weight'"),
        (lambda: mock.patch.object(dynamo, "trace_rules", object()), "is_callable_allowed"),
        (lambda: mock.patch.dict(dynamo._SKIPPED_GUARDS, skip_renamed_guards="2.7"), "skip_renamed_guards"),
    ],
    ids=["a pattern's error", "a private name", "a guard's setting"],
)
def test_a_fault_of_ours_warns_once_with_its_cause_and_raises_under_strict(broken, cause):
    x = Tensors()(4, 16)
    with broken():
        with fusing(), pytest.raises(flag_gems.FallbackError, match=cause):
            Calling(unit)(x)
        with fusing(strict=False), pytest.warns(match=cause) as heard:
            for layer in (Calling(unit), Calling(lambda x: unit(x))):
                assert torch.equal(layer(x), unit(x)) and cause in account.outcome_of(layer)
    assert len(heard) == 1


# Lifetimes.


class Gated(nn.Module):
    def __init__(self, hold):
        super().__init__()
        self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)
        self.first = hold(self)

    def project(self, x):
        return self.a(x)

    def forward(self, x):
        return torch.nn.functional.silu(self.first(x)) * self.b(x)


HOLDERS = {
    "a lambda": lambda layer: lambda x: layer.a(x),
    "a default": lambda layer: lambda x, layer=layer: layer.a(x),
    "a method": lambda layer: layer.project,
    "a partial": lambda layer: functools.partial(Gated.project, layer),
    "a parametrization": lambda layer: parametrizations.weight_norm(layer.a),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_layer_that_refers_to_itself_is_freed(hold):
    layer = Gated(hold).to(DEVICE)
    with fusing():
        layer(Tensors()(4, 16)).sum().backward()
        weights = [weakref.ref(x) for x in layer.parameters()]
        del layer
        gc.collect()
        assert flag_gems.stats()["gated"].triton == 1 and not any(x() is not None for x in weights)


# Recomputation.

VISITORS = {
    "a hook": lambda layer: layer.a.register_forward_hook(lambda *_: None),
    "a counter": lambda layer: FlopCounterMode(display=False),
    "a function mode": lambda layer: torch.overrides.BaseTorchFunctionMode(),
}


@pytest.mark.parametrize("visitor", VISITORS.values(), ids=VISITORS)
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("is_patched", [False, True], ids=["enabled", "patched"])
def test_a_recomputation_repeats_each_layers_choice(visitor, when, is_patched):
    def twice(x):
        return layer(checkpoint(layer, layer(x), use_reentrant=False))

    layer, x = Gated(HOLDERS["a method"]).to(DEVICE), Tensors()(4, 16, grad=True)
    twice(x).sum().backward()
    wanted, x.grad = x.grad, None
    if is_patched:
        flag_gems.patch(layer)
    with contextlib.nullcontext() if is_patched else fusing():
        with visitor(layer) if when == "forward" else contextlib.nullcontext():
            loss = checkpoint(twice, x, use_reentrant=False).sum()
        with visitor(layer) if when == "backward" else contextlib.nullcontext():
            loss.backward()
    torch.testing.assert_close(x.grad, wanted)
    # A hook leaves the layer fused around its child.
    is_fused = when == "backward" or visitor is VISITORS["a hook"]
    assert bool(flag_gems.stats()["gated"].triton) == is_fused
