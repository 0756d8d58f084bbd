import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck

from sepkit.dsp.tensors import unit
from sepkit.solvers import basis_pursuit, debias, fista, ista, lasso, omp
from sepkit.solvers.lowrank import low_rank_plus_sparse, truncated_svd
from tests.solvers.l1.test_lasso import oracle, problem
from tests.solvers.linear_programme.test_pursuit import random

# Each takes frames, atoms, one more differentiable input, and options.
TWICE = {
    "lasso": lambda x, a, p, **k: lasso(x, a, penalty=p, **k).codes,
    "ista": lambda x, a, p, **k: ista(x, a, penalty=p, **k).codes,
    "fista": lambda x, a, p, **k: fista(x, a, penalty=p, **k).codes,
    "nonnegative": lambda x, a, p, **k: lasso(x, a, penalty=p, nonnegative=True, **k).codes,
    "bound": lambda x, a, p, **k: lasso(x, a, bound=2 * p, **k).codes,
    "shared bound": lambda x, a, p, **k: lasso(x, a, bound=5 * p, shared_bound=True, **k).codes,
    "omp": lambda x, a, p, **_: omp(x, a * p, n_nonzero=3).codes,
    "debias": lambda x, a, p, **_: debias(x, a, omp(x, a, n_nonzero=3).codes, penalty=p),
    "noise": lambda x, a, p, **k: basis_pursuit(x, a, noise=p, weights=1 + p, **k).codes,
}
ONCE = {
    "programme": lambda x, a, p, **k: basis_pursuit(x, a, weights=p, **k).codes,
    "smoothed": lambda x, a, p, **k: basis_pursuit(x, a, smoothing=10 * p, **k).codes,
    "svd": lambda x, a, p, **_: truncated_svd(x + p * a[:3], 2),
    "low rank": lambda x, a, p, **k: low_rank_plus_sparse(x, a, penalty=2 * p, **k).codes,
}
ROUGH = {
    "rough programme": lambda x, a, p: basis_pursuit(x, a, weights=p, tol=0.01).codes,
    "rough smoothed": lambda x, a, p: basis_pursuit(x, a, smoothing=10 * p, tol=0.01).codes,
}
ALL = TWICE | ONCE | ROUGH


def inputs(device="cpu", dtype=torch.float64):
    given = (*problem(3, 9, 5), torch.tensor(0.4))
    return [x.to(device, dtype).requires_grad_() for x in given]


def slopes(coder, given, gain=1.0):
    codes = coder(*given)
    aim = torch.arange(codes.numel()).view_as(codes).to(codes).cos()
    return grad(codes, given, gain * aim)


def assert_near(found, expected, share):
    for own, other in zip(found, expected, strict=True):
        assert (own - other).norm() <= share * other.norm()


@pytest.mark.parametrize("name", TWICE | ONCE)
def test_the_gradient_is_the_finite_difference(name, device):
    given = inputs(device)
    # The same on every device, since about a third of all directions take the exact programme to another vertex.
    moves = [torch.randn_like(x, device="cpu").to(device) for x in given]
    found = sum((x * move).sum() for x, move in zip(slopes(ALL[name], given), moves, strict=True))
    with torch.no_grad():
        up, down = (
            ALL[name](*(x + h * move for x, move in zip(given, moves, strict=True)), tol=1e-9, max_iter=5000)
            for h in (1e-3, -1e-3)
        )
    aim = torch.arange(up.numel()).view_as(up).to(up).cos()
    assert found.item() == pytest.approx(((up - down) * aim).sum().item() / 2e-3, rel=0.01)


@pytest.mark.parametrize("shape", [(9,), (3, 1), (2, 3, 9)])
@pytest.mark.parametrize("name", ["lasso", "nonnegative", "debias"])
def test_gradcheck_passes_for_penalties_by_atom_and_frame_and_a_dictionary_per_file(name, shape):
    given = [x.requires_grad_() for x in (random(3, 5), unit(random(2, 9, 5)), 0.3 + random(*shape).abs() / 4)]
    assert gradcheck(lambda *x: ALL[name](*x, tol=1e-10), given, fast_mode=True)


def test_the_smoothed_programme_has_a_gradient_for_each_weight():
    given = [x.requires_grad_() for x in (random(2, 4), random(9, 4), 1 + random(9).abs())]
    assert gradcheck(
        lambda x, a, w: basis_pursuit(x, a, weights=w, smoothing=3.0, tol=1e-13).codes, given, fast_mode=True
    )


def test_a_bound_that_is_not_reached_has_the_gradient_of_least_squares():
    given = [x.requires_grad_() for x in (random(3, 8), random(4, 8))]
    expected = slopes(lambda x, a: x @ a.pinverse(), given)
    assert_near(slopes(lambda x, a: lasso(x, a, bound=50.0).codes, given), expected, 1e-8)


def test_so_do_frames_that_the_atoms_of_a_programme_do_not_span():
    given = [x.requires_grad_() for x in (random(3, 8), random(4, 8))]
    expected = slopes(lambda x, a: x @ a.pinverse(), given)
    assert_near(slopes(lambda x, a: basis_pursuit(x, a).codes, given), expected, 1e-8)


def closed_form(signs):
    def codes(frames, atoms, penalty):
        rows = []
        for frame, sign in zip(frames, signs, strict=True):
            own = atoms[sign != 0]
            values = torch.linalg.solve(own @ own.T, own @ frame - penalty * sign[sign != 0])
            rows.append(torch.zeros_like(sign).masked_scatter(sign != 0, values))
        return torch.stack(rows)

    return codes


@pytest.mark.parametrize("name", ["fista", "lasso"])
def test_rough_float32_codes_with_too_many_atoms_have_the_gradient_on_scikit_learns_support(name, device, monkeypatch):
    monkeypatch.setattr("sepkit.solvers.l1.choice.suits", lambda _: False)  # ADMM alone, as on a GPU
    given = [x.float().to(device).requires_grad_() for x in (*problem(10, 48, 16), torch.tensor(0.01))]
    exact = [x.detach().double().requires_grad_() for x in given]
    signs = oracle(exact[0].detach(), exact[1].detach(), 0.01).round(decimals=12).sign()

    def coder(*x):
        return ALL[name](*x, tol=0.02)

    assert (coder(*given) != 0).sum(1).max() > 16
    assert_near(slopes(coder, given), slopes(closed_form(signs), exact), 1e-4)


@pytest.mark.parametrize("name", ["lasso", "fista", "bound", "omp", "programme"])
def test_repeated_atoms_and_silence_leave_the_gradient_of_the_fit_as_it_is(name):
    def fit(frames, atoms, penalty):
        return ALL[name](frames, atoms, penalty) @ atoms

    def padded(frames, atoms, penalty):
        return fit(torch.cat([frames, 0 * frames]), torch.cat([atoms, -atoms[:6], 0 * atoms[:1]]), penalty)[:3]

    given = inputs(dtype=torch.float32)
    for found, expected in zip(slopes(padded, given), slopes(fit, given), strict=True):
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("tol", [1e-7, 0.01])
def test_a_programme_that_ends_short_of_its_vertex_has_the_gradient_at_the_vertex_of_highs(tol):
    frames, atoms = problem(6, 40, 12)
    split = torch.cat([atoms, -atoms]).T.numpy()
    parts = torch.tensor(np.stack([linprog(np.ones(80), A_eq=split, b_eq=x).x for x in frames.numpy()]))
    codes = parts[:, :40] - parts[:, 40:]
    # Shrinking one code leaves the vertex optimal, but hides that atom from the interior point.
    codes[range(6), codes.abs().argmax(1)] *= 1e-7
    given = [x.requires_grad_() for x in (codes @ atoms, atoms)]

    def coder(x, a):
        return basis_pursuit(x, a, tol=tol).codes

    assert (coder(*given) != 0).sum(1).max() > 12
    assert_near(slopes(coder, given), slopes(lambda *x: closed_form(codes.sign())(*x, 0), given), 1e-5)


def test_inputs_that_depend_on_each_other_are_counted_once():
    def codes(frames):
        return lasso(frames[:2], frames[2:], penalty=frames.abs().mean() / 2, tol=1e-10).codes

    assert gradcheck(codes, random(9, 4).requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("name", TWICE)
def test_second_derivatives_are_right(name):
    assert gradgradcheck(ALL[name], inputs(), fast_mode=True)


@pytest.mark.parametrize("name", ONCE | ROUGH)
def test_other_second_derivatives_raise_even_beside_another_path(name):
    frames, atoms, penalty = (x.detach() for x in inputs())
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.functional.hessian(lambda x: ALL[name](x, atoms, penalty).sum() + x.pow(3).sum(), frames)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", ["lasso", "bound", "omp", "programme", "low rank"])
def test_forward_mode_raises(name):
    frames, *rest = (x.detach() for x in inputs())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="reverse mode"):
        ALL[name](forward_ad.make_dual(frames, frames), *rest)


@pytest.mark.parametrize("name", ALL)
def test_tracking_autocast_and_the_default_dtype_change_nothing(name, device):
    given = inputs(device, torch.float32)
    codes, expected = ALL[name](*(x.detach() for x in given)), slopes(ALL[name], given)
    assert not codes.requires_grad
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(device.type, torch.bfloat16):
            found = ALL[name](*given)
            torch.testing.assert_close(slopes(lambda *_: found, given), expected, atol=0, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, codes, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["lasso", "omp", "programme", "svd"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_layers_half_precision_output_is_coded_in_float32(name, dtype, device):
    (frames, *rest), layer = inputs(device, torch.float32), torch.nn.Linear(5, 5, device=device)
    with torch.autocast(device.type, dtype):
        hidden = layer(frames)
        codes = ALL[name](hidden, *rest)
    codes.square().sum().backward()
    torch.testing.assert_close(codes, ALL[name](hidden.float(), *rest), atol=0, rtol=0)
    assert hidden.dtype == dtype and layer.weight.grad.isfinite().all() and layer.weight.grad.any()


def test_a_faint_gradient_passes_through_the_rough_programme_unharmed():
    given, coder = inputs(dtype=torch.float32), ALL["rough smoothed"]
    assert_near([x * 2**50 for x in slopes(coder, given, 2**-50)], slopes(coder, given), 1e-5)


def test_truncation_has_a_gradient_where_singular_values_repeat():
    frames = torch.block_diag(random(3, 3), torch.zeros(3, 2)).requires_grad_()
    assert gradcheck(lambda x: truncated_svd(x, 2), frames, fast_mode=True)


def test_robust_pca_has_the_gradient_of_its_low_rank_part():
    def low_rank(frames, penalty):
        return low_rank_plus_sparse(frames, penalty=penalty, tol=1e-11, max_iter=5000).low_rank

    given = [x.requires_grad_() for x in (random(4, 6), torch.tensor(0.55, dtype=torch.float64))]
    assert gradcheck(low_rank, given, eps=1e-5, fast_mode=True)


@pytest.mark.parametrize("name", ["lasso", "bound", "omp", "debias", "programme", "smoothed"])
@pytest.mark.parametrize("n_frames", [0, 2])
def test_no_frames_or_silent_ones_give_the_atoms_a_gradient_of_zero(name, n_frames):
    _, atoms, penalty = inputs()
    ALL[name](torch.zeros(n_frames, 5).double(), atoms, penalty).sum().backward()
    assert not atoms.grad.any()
