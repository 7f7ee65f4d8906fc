import functools

import pytest
import torch

import flag_gems
from flag_gems.modules import GemsRope
from tests.harness import (
    DEVICE,
    Tensors,
    assert_accurate,
    check,
    every_dtype,
    every_form,
    exact,
    interpreter_only,
    running_as,
)


def by_complex_product(q, k, cos, sin, positions=None, rotary_interleaved=False):
    positions = torch.arange(q.shape[-3]) if positions is None else positions
    turn = torch.complex(cos, sin)[positions].unsqueeze(-2)
    width = 2 * cos.shape[1]

    def rotate(x):
        a, b = (x[..., 0:width:2], x[..., 1:width:2]) if rotary_interleaved else x[..., :width].chunk(2, -1)
        z = torch.complex(a, b) * turn
        turned = torch.view_as_real(z).flatten(-2) if rotary_interleaved else torch.cat([z.real, z.imag], -1)
        return torch.cat([turned, x[..., width:]], -1)

    return rotate(q), rotate(k)


def check_rope(*inputs, rotary_interleaved=False, **options):
    function, reference = (
        functools.partial(f, rotary_interleaved=rotary_interleaved)
        for f in (flag_gems.apply_rotary_pos_emb, by_complex_product)
    )
    return check(function, *inputs, reference=reference, **options)


def positions_of(*shape):
    return torch.randint(20, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


both_styles = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@every_dtype
@every_form
@both_styles
def test_q_and_k_rotate_in_one_launch_with_gradients(dtype, form, interleaved):
    r = Tensors(dtype)
    inputs = r(2, 9, 6, 64, grad=True), r(2, 9, 2, 64, grad=True), r(20, 32), r(20, 32), positions_of(2, 9)
    assert check_rope(*inputs, rotary_interleaved=interleaved, form=form).kernels == ["rope", "rope"]


@both_styles
@pytest.mark.parametrize(("dim", "pairs"), [(2, 1), (24, 12), (80, 40), (40, 8), (7, 3)])
def test_odd_head_sizes_and_partial_rotation(interleaved, dim, pairs):
    r = Tensors()
    inputs = r(2, 5, 3, dim, grad=True), r(2, 5, 5, dim, grad=True), r(20, pairs), r(20, pairs)
    check_rope(
        *inputs, rotary_interleaved=interleaved, form="sm_80", tokens=2, wide=True, limits={"max_programs": 4}
    )


@pytest.mark.parametrize("tokens", [(7,), (0,), (2, 3, 4)])
def test_any_number_of_leading_dimensions(tokens):
    r = Tensors()
    check_rope(
        r(*tokens, 4, 16, grad=True),
        r(*tokens, 1, 16, grad=True),
        r(20, 8),
        r(20, 8),
        positions_of(*tokens).int(),
    )
    assert flag_gems.stats()["rope"].triton == 1


@both_styles
def test_any_strides(interleaved):
    r = Tensors()
    q, k = r(2, 4, 5, 32).transpose(1, 2)[..., ::2], r(1, 5, 1, 16).expand(2, -1, 3, -1)
    inputs = q.requires_grad_(), k.requires_grad_(), r(8, 20).T, r(20, 16)[:, 8:], positions_of(5)
    check_rope(*inputs, rotary_interleaved=interleaved)


@both_styles
def test_a_program_with_one_token_finds_its_position(interleaved):
    r = Tensors()
    inputs = r(3, 4, 2, 16, grad=True), r(3, 4, 2, 16, grad=True), r(20, 8), r(20, 8), positions_of(3, 4)
    check_rope(*inputs, rotary_interleaved=interleaved, form="sm_80", tokens=1)


@every_dtype
@pytest.mark.parametrize("heads_first", [True, False])
@pytest.mark.parametrize("batch", [1, 2])
def test_transformers_layout_takes_an_angle_for_each_feature(dtype, heads_first, batch):
    def by_halves(q, k, cos, sin):
        cos, sin = (t.unsqueeze(1 if heads_first else 2) for t in (cos, sin))
        return tuple(x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k))

    r = Tensors(dtype)
    q, k = (
        (x.transpose(1, 2) if heads_first else x).requires_grad_() for x in (r(2, 5, 4, 16), r(2, 5, 2, 16))
    )
    op = lambda *x: torch.ops.flag_gems.rope(*x, None, False, heads_first, dtype)  # noqa: E731
    ran = check(op, q, k, r(batch, 5, 16), r(batch, 5, 16), reference=by_halves, form="sm_90")
    assert ran.kernels == ["rope", "rope"]


@both_styles
def test_in_place_on_slices_of_a_packed_projection(interleaved):
    r = Tensors(torch.float16)
    packed, cos, sin, positions = r(7, 8, 24), r(20, 8), r(20, 8), positions_of(7)
    q, k, v = packed.split([4, 2, 2], 1)
    wanted, v_before = by_complex_product(*exact(q, k, cos, sin, positions), interleaved), v.clone()
    with running_as("sm_90") as ran:
        results = flag_gems.apply_rotary_pos_emb(q, k, cos, sin, positions, interleaved, inplace=True)
    assert results[0] is q and results[1] is k and torch.equal(v, v_before)
    assert ran.kernels == ["rope"] and flag_gems.stats()["rope_"].triton == 1
    assert_accurate(q, wanted[0])
    assert_accurate(k, wanted[1])


@pytest.mark.parametrize("inplace", [False, True])
def test_learned_tables_get_their_gradients(inplace):
    r = Tensors()
    inputs = r(1, 5, 2, 16, grad=True), r(1, 5, 1, 16, grad=True), r(20, 8, grad=True), r(20, 8, grad=True)
    rotate = lambda q, k, *tables: flag_gems.apply_rotary_pos_emb(q * 1, k * 1, *tables, inplace=inplace)  # noqa: E731
    assert check(rotate, *inputs, reference=by_complex_product, strict=False).kernels == ["rope", "rope"]
    assert flag_gems.stats()["rope_backward"].reasons == {"gradients of cos and sin": 1}


@interpreter_only  # On a GPU it is a device assert, which ends the process's context.
@pytest.mark.parametrize("position", [-1, 20])
def test_a_position_outside_the_tables_is_an_index_error(position):
    r = Tensors()
    with running_as(), pytest.raises(IndexError, match="outside the cos and sin tables"):
        flag_gems.apply_rotary_pos_emb(
            r(2, 1, 16), r(2, 1, 16), r(20, 8), r(20, 8), torch.tensor([0, position])
        )


def test_shapes_that_do_not_fit_are_named():
    r = Tensors()
    with pytest.raises(ValueError, match="30 tokens, but cos and sin have only 20"):
        flag_gems.apply_rotary_pos_emb(r(1, 30, 1, 16), r(1, 30, 1, 16), r(20, 8), r(20, 8))
    with pytest.raises(ValueError, match=r"must be \(max_length, 8\)"):
        flag_gems.apply_rotary_pos_emb(r(1, 3, 1, 16), r(1, 3, 1, 16), r(20, 16), r(20, 16))


def test_the_module_builds_the_standard_tables():
    r = Tensors()
    angles = torch.arange(20.0).double()[:, None] / 100 ** (torch.arange(8.0).double() / 8)
    reference = lambda q, k: by_complex_product(q, k, angles.cos(), angles.sin())  # noqa: E731
    module = GemsRope(16, 20, 100, False, torch.float32, DEVICE)
    assert check(module, r(1, 4, 2, 16), r(1, 4, 1, 16), reference=reference).kernels == ["rope"]
