import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flag_gems
from flag_gems.modules.loss import GemsCrossEntropyLoss, GemsLinearCrossEntropyLoss
from flag_gems.ops.loss import linear_ops
from flag_gems.ops.loss.cross_entropy_ops import accumulate_product_op
from flag_gems.ops.loss.linear_ops import cross_entropy_loss, linear_cross_entropy
from flag_gems.runtime import calls
from tests.harness import (
    DEVICE,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    exact,
    interpreter_only,
    running_as,
    with_gradients,
)
from tests.ops.rare_classes import assert_keeps_rare_classes, rare_classes

OPS = ["mm"]
SMALL_CHIP = {"max_block": 256}
EVERY_OPTION = {"label_smoothing": 0.2, "softcap": 2.5, "z_loss": 0.03, "ignore_index": 2}
CLASSES, HIDDEN = 37, 16

every_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    for name in ("LEAST_ROWS", "MOST_ROWS", "ROW_STEP"):
        monkeypatch.setattr(linear_ops, name, 8)


def labels(*shape, classes=CLASSES, ignored=-100):
    target = torch.randint(classes, shape, generator=torch.Generator().manual_seed(1))
    target.view(-1)[1::4] = ignored
    return target.to(DEVICE)


def stock(x, target, weight=None, reduction="mean", softcap=None, z_loss=0.0, **options):
    z = softcap * torch.tanh(x / softcap) if softcap else x
    loss = F.cross_entropy(z, target, weight, reduction=reduction, **options)
    if not z_loss:
        return loss
    squares = z.logsumexp(min(1, z.ndim - 1), keepdim=True).square().expand_as(z)
    ignored = options.get("ignore_index", -100)
    return loss - z_loss * F.nll_loss(squares, target, weight, reduction=reduction, ignore_index=ignored)


def stock_linear(x, linear_weight, target, bias=None, *, logit_scale=1.0, **options):
    loss = stock(F.linear(x, linear_weight, bias).flatten(0, -2) * logit_scale, target.flatten(), **options)
    return loss.view(target.shape) if loss.ndim else loss


def head(rows=(20,), dtype=torch.float32, wanted=(True, True, True), ignored=-100):
    new = Tensors(dtype)
    x, weight = new(*rows, HIDDEN, grad=wanted[0]), new(CLASSES, HIDDEN, scale=0.3, grad=wanted[1])
    return x, weight, labels(*rows, ignored=ignored), new(CLASSES, grad=wanted[2])


@every_dtype
def test_the_logits_are_read_once_each_way(dtype):
    x = Tensors(dtype)(9, CLASSES, scale=3, grad=True)
    witness = check(cross_entropy_loss, x, labels(9), reference=stock, ops=OPS, form="sm_90")
    assert witness.kernels == ["cross_entropy", "add_up", "cross_entropy_backward"]


@every_reduction
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [(5, 300), (2, 7, 3, 2), (7,)], ids=str)
def test_every_option_on_rows_wider_than_a_tile_and_on_any_rank(reduction, weighted, shape):
    new, dim = Tensors(), min(1, len(shape) - 1)
    target = labels(*shape[:dim], *shape[dim + 1 :], classes=shape[dim], ignored=2)
    inputs = new(*shape, scale=3, grad=True), target, new(shape[dim]).abs() if weighted else None
    witness = check(
        lambda *inputs: cross_entropy_loss(*inputs, reduction, **EVERY_OPTION),
        *inputs,
        reference=lambda *inputs: stock(*inputs, reduction, **EVERY_OPTION),
        ops=OPS,
        form="sm_90",
        limits=SMALL_CHIP,
        wide=weighted,
    )
    assert witness.kernels[-1] == "cross_entropy_backward"


@every_reduction
@pytest.mark.parametrize("target", [[-100, -100], [299, 0], []], ids=str)
def test_masked_classes_and_batches_in_which_nothing_counts(reduction, target):
    x = Tensors()(2, 300)
    x[0, :290] = x[1, 5:] = -torch.inf
    inputs = x[: len(target)].requires_grad_(), torch.tensor(target, dtype=torch.int64, device=DEVICE)
    wanted = with_gradients(lambda *inputs: stock(*inputs, None, reduction), *inputs)
    with running_as("sm_90", ops=OPS, limits=SMALL_CHIP):
        got = with_gradients(lambda *inputs: cross_entropy_loss(*inputs, None, reduction), *inputs)
    torch.testing.assert_close(got, wanted, equal_nan=True)
    assert flag_gems.stats()["cross_entropy_backward"].triton == 1


def test_only_the_log_sum_exp_is_kept_for_backward():
    x, target, saved = Tensors()(9, CLASSES, grad=True), labels(9), []
    with running_as(ops=OPS), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        cross_entropy_loss(x, target)
    assert [tuple(each.shape) for each in saved if each is not x and each is not target] == [(9,), (), (9,)]


@interpreter_only
@pytest.mark.parametrize("bad", [CLASSES, -1, 2**32])
def test_a_bad_class_is_an_error(bad):
    with running_as(ops=OPS), pytest.raises(IndexError, match="not one of the classes"):
        cross_entropy_loss(Tensors()(2, CLASSES), torch.tensor([0, bad]))


def test_probabilities_as_targets_are_left_to_pytorch():
    new = Tensors()
    inputs = new(4, 5, grad=True), new(4, 5).softmax(1), new(5).abs()
    assert not check(cross_entropy_loss, *inputs, reference=stock, ops=OPS, strict=False).launches
    assert dict(flag_gems.stats()["cross_entropy"].reasons) == {"the targets are probabilities": 1}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "average"}, ValueError, "reduction"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"softcap": 0.0}, ValueError, "softcap"),
        ({"target": torch.zeros(3, dtype=torch.int64)}, RuntimeError, "target"),
        ({"weight": torch.ones(3)}, RuntimeError, "one for each class"),
        ({"weight": torch.ones(CLASSES, requires_grad=True)}, RuntimeError, "detach"),
        ({"bias": torch.ones(3)}, RuntimeError, "bias"),
        ({"bias": torch.ones(CLASSES).double()}, RuntimeError, "dtype"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    arguments = dict(zip(("x", "linear_weight", "target", "bias"), head(), strict=True))
    with pytest.raises(error, match=message):
        linear_cross_entropy(**arguments | change)


@every_reduction
def test_the_linear_loss_with_every_option_over_uneven_chunks(reduction):
    options = {**EVERY_OPTION, "reduction": reduction, "logit_scale": 0.7}
    witness = check(
        lambda *inputs: linear_cross_entropy(*inputs[:4], weight=inputs[4], **options),
        *head((2, 10), ignored=2),
        Tensors()(CLASSES).abs(),
        reference=lambda *inputs: stock_linear(*inputs[:4], weight=inputs[4], **options),
        ops=OPS,
        roundings=2,
    )
    assert witness.kernels.count("gemm") == 3 * (4 if reduction == "none" else 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_give_an_fp32_loss_with_hoppers_products(dtype):
    witness = check(
        linear_cross_entropy, *head(dtype=dtype), reference=stock_linear, ops=OPS, form="sm_90", roundings=2
    )
    assert witness.kernels.count("gemm") == 9
    assert linear_cross_entropy(*head((2,), dtype)).dtype == torch.float32


def test_the_weights_gradient_is_rounded_once_however_many_chunks_add_to_it():
    # The first chunk adds 1024 to an element and each of the next six adds 4, which bf16 alone would drop.
    x = torch.zeros(56, 1, dtype=torch.bfloat16, device=DEVICE) + 1
    x[:8] = 256
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    with running_as(ops=OPS):
        linear_cross_entropy(
            x, weight, torch.zeros(56, dtype=torch.int64, device=DEVICE), reduction="sum"
        ).backward()
    assert weight.grad.flatten().tolist() == [-1048, 1048]


def test_a_loss_scale_rescues_fp16_gradients_that_a_mean_would_flush():
    x, weight, target, _ = head(dtype=torch.float16)
    # A heavy class in one row makes the mean's divisor as large as that of a long batch.
    class_weights = torch.full((CLASSES,), 2.0**-3, device=DEVICE).index_fill(0, target[:1], 2.0**14)
    rest = target != target[0]
    leaves = exact(x, weight, target, class_weights)
    (stock_linear(*leaves[:3], weight=leaves[3]) * 2**12).backward()
    with running_as(ops=OPS):
        (linear_cross_entropy(x, weight, target, weight=class_weights) * 2**12).backward()
    assert_accurate(x.grad[rest], leaves[0].grad[rest.cpu()], roundings=4)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("options", [{}, {"z_loss": 1e-4}, {"weight": 3.0}], ids=str)
def test_a_loss_scale_keeps_the_fp16_gradients_of_rare_classes(options, reduction):
    x, weight = rare_classes(12, CLASSES, HIDDEN)
    target = labels(12, classes=8)
    options = {
        name: x.new_full((CLASSES,), each) if name == "weight" else each for name, each in options.items()
    }
    leaves = exact(x, weight, target)
    stock_options = dict(zip(options, exact(*options.values()), strict=True))
    (stock_linear(*leaves, reduction=reduction, **stock_options) * 2**9).backward()
    with running_as(ops=OPS):
        (linear_cross_entropy(x, weight, target, reduction=reduction, **options) * 2**9).backward()
    assert_keeps_rare_classes(weight.grad, leaves[1].grad)
    assert_accurate(x.grad, leaves[0].grad, roundings=8)


def test_the_factor_that_keeps_them_overflows_nothing():
    """Every row is confidently wrong, under large weights and options that enlarge the gradient."""
    x = torch.ones(16, 1, dtype=torch.float16, device=DEVICE, requires_grad=True)
    weight = torch.tensor([[50.0], [-50.0]], dtype=torch.float16, device=DEVICE, requires_grad=True)
    target, class_weights = torch.ones(16, dtype=torch.long, device=DEVICE), x.new_tensor([1.0, 9.0])
    leaves = exact(x, weight, target, class_weights)
    stock(F.linear(*leaves[:2]) * 4, *leaves[2:], z_loss=0.01).backward()
    with running_as(ops=OPS):
        linear_cross_entropy(x, weight, target, weight=class_weights, z_loss=0.01, logit_scale=4).backward()
    assert_accurate(x.grad, leaves[0].grad, roundings=2)
    assert_accurate(weight.grad, leaves[1].grad, roundings=2)


@pytest.mark.parametrize(
    ("wanted", "products"),
    [((False,) * 3, 1), ((True, False, False), 2), ((False, True, False), 2), ((False, False, True), 1)],
    ids=str,
)
def test_no_work_is_done_for_a_gradient_that_is_not_wanted(wanted, products):
    witness = check(linear_cross_entropy, *head((8,), wanted=wanted), reference=stock_linear, ops=OPS)
    assert witness.kernels.count("gemm") == products
    assert ("cross_entropy_backward" in witness.kernels) == any(wanted)


def test_no_gradient_is_computed_under_no_grad():
    with running_as(ops=OPS) as witness, torch.no_grad():
        linear_cross_entropy(*head((8,)))
    assert witness.kernels == ["gemm", "cross_entropy", "add_up"]


@pytest.mark.parametrize("rows", [0, 3])
def test_a_mean_over_no_rows_is_nan_with_zero_gradients(rows):
    x, weight, target, bias = head((rows,))
    with running_as(ops=OPS):
        loss, *gradients = with_gradients(linear_cross_entropy, x, weight, target.fill_(-100), bias)
    assert loss.isnan()
    assert [int(gradient.count_nonzero()) for gradient in gradients] == [0, 0, 0]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_backward_runs_twice_and_overwrites_nothing(reduction):
    x, weight, target, bias = inputs = head((9,))
    logits = Tensors()(9, CLASSES, grad=True)
    with running_as(ops=OPS):
        for loss, leaves in [
            (lambda: linear_cross_entropy(*inputs, reduction=reduction), (x, weight, bias)),
            (lambda: cross_entropy_loss(logits, target, reduction=reduction), (logits,)),
        ]:
            grad = torch.full((9,) if reduction == "none" else (), 3.0, device=DEVICE)
            before, result = [each.detach().clone() for each in (grad, *leaves)], loss()
            first = [each.clone() for each in torch.autograd.grad(result, leaves, grad, retain_graph=True)]
            torch.testing.assert_close(torch.autograd.grad(result, leaves, grad), first, rtol=0, atol=0)
            torch.testing.assert_close([grad, *leaves], before, rtol=0, atol=0)


def test_the_policy_may_leave_the_products_to_pytorch(monkeypatch):
    inputs = head()
    wanted = with_gradients(stock_linear, *exact(*inputs))
    with running_as(ops=["addmm"], strict=False) as witness, monkeypatch.context() as patch:
        patch.setattr(calls, "settings", calls.Settings(weighs_speed=True))
        got = with_gradients(linear_cross_entropy, *inputs)
    assert "gemm" not in witness.kernels
    assert witness.kernels.count("cross_entropy_backward") == 3
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, theirs, roundings=2)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "it waits for the device"
        result = op(*args, **(kwargs or {}))
        self.shapes |= {tuple(each.shape) for each in tree_leaves(result) if isinstance(each, torch.Tensor)}
        return result


def test_fake_tensors_show_one_chunk_of_logits_and_no_more(monkeypatch):
    monkeypatch.undo()
    with running_as("sm_90", ops=OPS), FakeTensorMode():
        x, weight = (
            torch.empty(rows, 2048, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
            for rows in (16380, 128256)
        )
        with Allocations() as seen:
            linear_cross_entropy(x, weight, torch.empty(16380, dtype=torch.int64, device=DEVICE)).backward()
    assert {rows for rows, *rest in filter(None, seen.shapes) if rest == [128256]} - {2048} == {4096, 4092}


def test_autocast_multiplies_in_half_precision_and_keeps_the_loss_in_fp32():
    inputs, logits = head((8,)), Tensors(torch.bfloat16)(8, CLASSES)
    with running_as(ops=OPS) as witness:
        with torch.autocast(DEVICE, torch.bfloat16):
            losses = linear_cross_entropy(*inputs), cross_entropy_loss(logits, inputs[2])
        losses[0].backward()
    assert [loss.dtype for loss in (*losses, inputs[1].grad)] == [torch.float32] * 3
    assert {launch.arguments["x"].dtype for launch in witness.launches if "lse" in launch.arguments} == {
        torch.bfloat16
    }
    assert_accurate(losses[1], stock(*exact(logits, inputs[2])))


def both_losses(x, weight, target, bias, linear=linear_cross_entropy, plain=cross_entropy_loss):
    """x depends on the weight, as with a tied embedding."""
    options = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}
    per_row = linear(x, weight, target, reduction="none").square().sum()
    return (
        linear(x + weight[0], weight, target, bias, **options)
        + per_row
        + plain(x, target % HIDDEN, **options)
    )


def both_stock_losses(*inputs):
    return both_losses(*inputs, linear=stock_linear, plain=stock)


def test_second_derivatives_are_right():
    def penalty(loss):
        def of(x, weight, target, bias):
            return sum(
                grad.square().sum()
                for grad in torch.autograd.grad(loss(x, weight, target, bias), (x, weight), create_graph=True)
            )

        return of

    witness = check(
        penalty(both_losses),
        *head((6,)),
        reference=penalty(both_stock_losses),
        ops=["rope"],
        strict=False,
        roundings=4,
    )
    assert "cross_entropy" in witness.kernels


def test_torch_func_falls_back_to_right_results():
    x, *rest = head((6,), wanted=(False,) * 3)
    batch = torch.stack([x, -x])
    with running_as(ops=["rope"], strict=False) as witness:
        got = torch.func.vmap(torch.func.grad(lambda x: both_losses(x, *rest)))(batch)
    assert not witness.launches
    assert_accurate(got[1], torch.func.grad(both_stock_losses)(*exact(-x, *rest)), roundings=4)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_compiled_graph_runs_the_kernels(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(both_losses, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    witness = check(compiled, *head((10,)), reference=both_stock_losses, ops=OPS, roundings=4)
    assert witness.kernels.count("gemm") == 2 * (3 + 4)


def library_calls():
    (x, weight, target, bias), new, options = head((9,)), Tensors(), (-100, 0.1, 3.0, 0.01, 0.5)
    one = torch.ones((), device=DEVICE)
    yield "cross_entropy", (new(9, CLASSES, grad=True), target, None, 1, False, *options)
    yield "cross_entropy_backward", (one, new(9, CLASSES), target, None, new(9), one, *options, new(9))
    yield "cross_entropy_in_place", (new(9, CLASSES), None, target, None, *options, None)
    yield "accumulate_product", (new(4, 5), new(4, 3), new(3, 5), False)
    yield "scale_gradient", (new(4, 5), one, one, new(1, dtype=torch.float16))
    yield "linear_cross_entropy", (x, weight, bias, target, None, None, 1, [True] * 3, *options)


@pytest.mark.parametrize("name", [name for name, _ in library_calls()])
def test_opcheck(name):
    with running_as(ops=["rope"]) as witness:
        torch.library.opcheck(getattr(torch.ops.flag_gems, name).default, dict(library_calls())[name])
    assert witness.launches


def test_the_modules_pass_their_options_and_keep_the_class_weights_as_a_buffer():
    (x, weight, target, bias), class_weights = head((6,), ignored=2), Tensors()(CLASSES).abs()
    plain = GemsCrossEntropyLoss(class_weights, reduction="sum", **EVERY_OPTION)
    linear = GemsLinearCrossEntropyLoss(class_weights, reduction="sum", logit_scale=2.0, **EVERY_OPTION)
    logits = F.linear(x, weight, bias) * 2
    with running_as(ops=OPS):
        losses = plain(logits, target), linear(x, weight, target, bias)
    for loss in losses:
        assert_accurate(loss, stock(*exact(logits, target, class_weights), "sum", **EVERY_OPTION))
    assert list(plain.state_dict()) == list(linear.state_dict()) == ["weight"]


@every_dtype
@pytest.mark.parametrize("form", ["sm_90", "sm_80"])
def test_the_product_gives_the_loss_its_log_sums(dtype, form):
    r = Tensors(dtype)
    x, weight, bias = r(8, HIDDEN, scale=8, grad=True), r(300, HIDDEN, grad=True), r(300)
    bias[:130] = -torch.inf  # Whole tiles of a row are empty.
    inputs = x, weight, labels(8, classes=170).clamp(min=0) + 130, bias
    ran = check(linear_cross_entropy, *inputs, reference=rounded_like(dtype), ops=OPS, roundings=4, form=form)
    (loss,) = (
        launch for launch in ran.launches if "log_sums" in launch.arguments and "target" in launch.arguments
    )
    assert "merge_sums" in ran.kernels and loss.arguments["log_sums"]


def rounded_like(dtype):
    def reference(x, weight, target, bias):
        logits = F.linear(x, weight, bias)
        rounding = (logits.to(dtype).double() - logits).nan_to_num().detach()
        return F.cross_entropy(logits + rounding, target)

    return reference


def test_hopper_adds_a_chunks_product_without_reading_the_total():
    r = Tensors(torch.bfloat16)
    total, a, b = r(150, 300, dtype=torch.float32), r(72, 150).T, r(72, 304)[:, :300]
    wanted = torch.addmm(*exact(total, a, b))
    with running_as("sm_90", ops=OPS) as ran:
        calls.run(accumulate_product_op, total, a, b, False)
    (launch,) = ran.launches
    assert (launch.arguments["C_ACCESS"], launch.arguments["extra"]) == ("added_quarters", None)
    assert_accurate(total, wanted)
