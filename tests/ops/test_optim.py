import math
import random
import time

import pytest
import torch

import flag_gems
from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.calls import FallbackError
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.specs import TensorSpec
from tests.harness import DEVICE, INTERPRETED, Tensors, assert_accurate, exact, running_as

LIST_OPS = [name for name in OPS if name.startswith(("foreach_", "fused_adam", "amp_"))]
SMALL_TILES = {"block": 16, "tail": 4, "blocks": 2}
INF, NAN = math.inf, math.nan


def _running(form=None, **options):
    return running_as(form, ops=LIST_OPS, **options)


def _plan(name, *args, target="sm_90", **kwargs):
    return make_plan(OPS[name], args, kwargs, Conditions(named_target(target)))


def _trained(optimizer, dtype, **options):
    draw = Tensors(torch.float32)
    params = [torch.nn.Parameter(draw(*shape).to(dtype)) for shape in [(3, 5), (), (40,)]]
    steps = optimizer(params, **{"lr": 0.05} | options)
    for _ in range(3):
        for param in params:
            param.grad = draw(*param.shape).to(dtype)
        torch.nn.utils.clip_grad_norm_(params, 2.0, foreach=True)
        torch.nn.utils.clip_grad_value_(params, 0.4, foreach=True)
        steps.step()
    return torch.cat([param.detach().flatten() for param in params])


class _AtenCalls(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__.removesuffix(".default"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.Adam, {"foreach": True, "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
        (torch.optim.Adam, {"foreach": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"foreach": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"foreach": True, "momentum": 0.9, "dampening": 0.2, "maximize": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.Adam, {"fused": True, "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ],
)
def test_an_optimizer_step_matches_fp64_with_every_list_op_ours(optimizer, options):
    with _AtenCalls() as calls:
        wanted = _trained(optimizer, torch.float64, **options)
    with _running() as witness:
        got = _trained(optimizer, torch.float32, **options)
    assert_accurate(got, wanted.cpu())
    assert {"each_partial_norms", "each_adam" if "fused" in options else "each_add"} <= set(witness.kernels)
    ours = {overload for name in LIST_OPS for overload in OPS[name].aten}
    assert {name for name in calls.names if name.startswith(("_foreach", "_fused"))} <= ours


def _adam(lists, steps, **options):
    plain = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    torch._fused_adamw_(*lists, [], steps, **plain | {"amsgrad": False, "maximize": False} | options)


@pytest.mark.parametrize("beta2", [0.0, 0.999, 1 - 1e-7])
def test_adam_keeps_the_digits_of_one_minus_beta(beta2):
    lists = [[torch.full((70,), value, device=DEVICE)] for value in (0.0, 2.0, 0.0, 0.0)]
    with _running(**SMALL_TILES) as witness:
        _adam(lists, [torch.ones((), device=DEVICE)], beta2=beta2)
    assert witness.kernels == ["each_adam"]
    assert_accurate(lists[3][0], torch.full((70,), 4 * (1 - beta2), dtype=torch.float64), roundings=0.25)
    assert_accurate(lists[0][0], torch.full((70,), -0.1, dtype=torch.float64), roundings=0.5)


def test_a_step_that_found_inf_writes_nothing():
    draw, one = Tensors(), torch.ones((), device=DEVICE)
    lists = [[draw(70)] for _ in range(4)]
    before = [x.clone() for (x,) in lists]
    with _running(**SMALL_TILES) as witness:
        _adam(lists, [one], grad_scale=one * 8, found_inf=one.clone())
    assert witness.kernels == ["each_adam"]
    assert all(torch.equal(x, old) for (x,), old in zip(lists, before, strict=True))


@pytest.mark.parametrize(("place", "bad"), [(0, INF), (40, NAN), (69, -INF), (5, 6e4)])
def test_unscaling_finds_a_bad_gradient_in_any_block_or_tail(place, bad):
    grads = [torch.ones(9, device=DEVICE), torch.ones(70, device=DEVICE, dtype=torch.float16)]
    grads[1][place] = bad
    wanted, found = [x / 4 for x in grads], torch.zeros(1, device=DEVICE)
    with _running(**SMALL_TILES) as witness:
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.full((1,), 0.25, device=DEVICE))
    assert witness.kernels == ["each_unscale"] * 2
    assert found.item() == (not math.isfinite(bad))
    torch.testing.assert_close(grads, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("order", [0, 1, 2, 3.5, -2, INF, -INF])
def test_norms_combine_many_chunks_and_pieces_and_keep_nan(order):
    draw = Tensors()
    tensors = [draw(150), draw(7, 6)[:, ::2], draw(37), draw(5, dtype=torch.float64)]
    tensors[2][3] = NAN
    wanted = [torch.linalg.vector_norm(x, order).to(x.dtype) for x in tensors]
    with _running(**SMALL_TILES, longest=64) as witness:
        got = torch._foreach_norm(tensors, order)
    assert "each_norms" in witness.kernels
    torch.testing.assert_close(list(got), wanted, equal_nan=True)


def _laid_out(rng, draw, shape, dtype):
    values = draw(*shape, dtype=dtype)
    match rng.choice(["plain", "plain", "unaligned", "gaps", "transposed"]):
        case "unaligned":
            return values.new_empty(values.numel() + 1)[1:].view(shape).copy_(values)
        case "gaps":
            return values.new_empty((*shape, 2))[..., 0].copy_(values)
        case "transposed" if len(shape) == 2:
            return values.t().contiguous().t()
    return values


@pytest.mark.parametrize("seed", range(4))
def test_lists_of_any_sizes_strides_and_dtypes(seed):
    rng, draw = random.Random(seed), Tensors(seed=seed)
    shapes = [[rng.choice([0, 1, 4, 9, 11]) for _ in range(rng.randrange(3))] for _ in range(9)]
    dtypes = [rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64]) for _ in shapes]
    xs, ys, zs = (
        [_laid_out(rng, draw, *pair) for pair in zip(shapes, dtypes, strict=True)] for _ in range(3)
    )
    values = [rng.uniform(-2, 2) for _ in shapes]
    wanted = [
        x + value * (y * z) for x, y, z, value in zip(*(exact(*t) for t in (xs, ys, zs)), values, strict=True)
    ]
    with _running(**SMALL_TILES, longest=64, limits={"max_programs": 3}) as witness:
        torch._foreach_addcmul_(xs, ys, zs, values)
    assert "each_addcmul" in witness.kernels
    for got, expected in zip(xs, wanted, strict=True):
        assert_accurate(got, expected, roundings=2)


def test_a_list_longer_than_one_launch_on_hopper():
    xs = [torch.full((size,), 1.0, device=DEVICE) for size in [*range(1, 66), 5000]]
    with _running("sm_90") as witness:
        torch._foreach_mul_(xs, list(range(len(xs))))
    assert witness.kernels == ["each_mul"] * 2
    assert all((x == place).all() for place, x in enumerate(xs))


def test_one_compilation_serves_a_model_and_its_launches_fit():
    tensors = [TensorSpec.dense((size,), torch.bfloat16) for size in [1, 16, 2**31 + 5, *range(7, 304)]]
    one = TensorSpec.dense((), torch.float32)
    options = {"lr": one, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
    options |= {"amsgrad": True, "maximize": False, "grad_scale": one, "found_inf": one}
    launches = _plan("fused_adamw_", *[tensors] * 5, [one] * 300, **options).launches
    assert len(launches) == 5
    (kernel,) = {launch.kernel for launch in launches}
    variables = [parameter for parameter in kernel.params if not parameter.is_constexpr]
    assert len(variables) <= 500 and all(parameter.do_not_specialize for parameter in variables)
    assert max(x for launch in launches for x in launch.arguments.values() if type(x) is int) < 2**31


def test_changing_rates_do_not_miss_the_plan_cache():
    draw = Tensors()
    lists, steps = [[draw(3).abs(), draw(4).abs()] for _ in range(4)], [draw().abs(), draw().abs()]
    with _running() as witness:
        for rate in (0.1, 0.03, 1e-5):
            _adam(lists, steps, lr=rate)
            torch._foreach_addcdiv_(*lists[:3], [-rate, -rate / 2])
        assert len((calls.replaying or current_engine()).cache) == 2
    assert len(witness.launches) == 6


def test_versions_change_as_under_pytorch():
    def versions():
        draw = Tensors()
        xs, ys, lists = [draw(3), draw(0)], [draw(3), draw(0)], [[draw(3).abs()] for _ in range(4)]
        torch._foreach_add_(xs, ys)
        torch._foreach_zero_(xs)
        _adam(lists, [draw().abs()])
        with torch.inference_mode():
            torch._foreach_neg_([draw(3)])
        return [x._version for x in (*xs, *ys, *(x for (x,) in lists))]

    wanted = versions()
    with _running() as witness:
        assert versions() == wanted and wanted[0] == (1 if DEVICE == "cuda" else 2)
    assert len(witness.launches) == 4


def test_tensors_that_overlap_are_left_to_pytorch():
    x = torch.ones(12, device=DEVICE)
    with _running() as witness:
        torch._foreach_add_(list(x.split(4)), list(x.split(4)))
        torch._foreach_mul_([x[::2], x[1::2]], 3)
        for call in (
            lambda: torch._foreach_mul_([x, x], 2),
            lambda: torch._foreach_mul_([x[:5], x[8:], x[4:6]], 2),
            lambda: torch._foreach_add_([x[:4], x[4:8]], [x[8:], x[:4]]),
            lambda: torch._foreach_mul_([x], x[7]),
        ):
            with pytest.raises(FallbackError, match="overlaps"):
                call()
    assert witness.launches and x.tolist() == [6] * 12


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch._foreach_add_([x], [x, x]),
        lambda x: torch._foreach_add_([x[:1].clone()], [x]),
        lambda x: torch._foreach_add_([x.long()], 0.5),
        lambda x: torch._foreach_div_([x.long()], 2),
        lambda x: torch._foreach_mul_([x.clone()], x),
        lambda x: torch._foreach_norm([x[:0]], INF),
    ],
)
def test_bad_input_raises_pytorchs_error(call):
    with _running(strict=False) as witness, torch.inference_mode(), pytest.raises(RuntimeError):
        call(torch.ones(3, device=DEVICE))
    assert not witness.launches and any(counts.reasons for counts in flag_gems.stats().values())


@pytest.mark.skipif(not INTERPRETED, reason="plans from CPU tensors")
def test_planning_views_of_one_buffer_takes_linear_time():
    def seconds(count):
        views = list(torch.empty(2 * count * 8).split(8))
        start = time.process_time()
        _plan("foreach_add_", views[::2], views[1::2])
        return time.process_time() - start

    assert min(seconds(1200) for _ in range(2)) < 24 * min(seconds(150) for _ in range(3))


def test_long_lists_that_differ_in_one_tensor_share_no_plan():
    def lists():
        r = Tensors()
        flat = r(12)
        last = {
            "dense": r(2, 3),
            "transposed": r(3, 2).T,
            "with gaps": r(2, 6)[:, ::2],
            "longer": r(2, 4),
            "unaligned": flat[1:7].view(2, 3),
            "half": r(2, 3).half(),
            "empty": r(0, 3),
        }
        return [[*(r(2, 3) for _ in range(39)), x] for x in last.values()]

    def run():
        every = lists()
        for tensors in every * 2:
            torch._foreach_add_(tensors, [torch.arange(x.numel()).view(x.shape).to(x) for x in tensors])
        return every

    wanted = run()
    with running_as(ops=["foreach_add_"]) as ran:
        torch.testing.assert_close(run(), wanted, rtol=0, atol=0)
    assert len(ran.launches) >= 14
