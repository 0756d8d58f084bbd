"""What each main call computes and moves, counted operation by operation, beside what this device can do."""

import math
from collections import Counter
from unittest import mock

import torch
from common import speech, timed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sepkit
from races import aim, learned_problem, programme, pulse_problem, unit_frames
from sepkit import scenes
from sepkit.dictionaries.learner import first_atoms, minibatches
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.dsp.products import inner
from sepkit.solvers import basis_pursuit, lasso, omp

HEADER = ("work", "launches", "waits", "GFLOP", "GB", "ms", "share of the product rate", "share of the copy rate")
WAITS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "bincount", "masked_select", "_unique2"}
PICKS = {"gather", "index", "index_select", "_embedding_bag_forward_only", "embedding_bag", "_embedding_bag"}
PUTS = {"scatter_", "scatter_add_", "index_copy_", "index_put_"}


def operations(name, args, result):
    """Floating-point operations. Whatever is not named here counts one for each element of its largest tensor."""
    if name in ("mm", "bmm", "matmul"):
        return 2 * result.numel() * args[0].shape[-1]
    if name == "baddbmm_":
        return 2 * result.numel() * args[1].shape[-1]
    if name in ("convolution", "conv2d", "_linear_pointwise"):
        return 2 * result.numel() * args[1].shape[1]
    if "embedding_bag" in name:
        return 2 * args[1].numel() * args[0].shape[1]
    if "fft" in name and "freq" not in name:
        signal = result if "c2r" in name or "irfft" in name else args[0]
        return 2.5 * signal.numel() * math.log2(signal.shape[-1])
    if "cholesky" in name:
        return args[0].numel() * args[0].shape[-1] / 3
    if name in PICKS | PUTS or "copy" in name or "empty" in name or name in ("cat", "stack", "clone"):
        return 0
    return max(
        (x.numel() for x in tree_leaves([args, result]) if torch.is_tensor(x) and x.is_floating_point()), default=0
    )


class Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with self:  # in inference mode, composite operations arrive whole
            if (result := function.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if not function.is_view and name != "_unsafe_view" and "empty" not in name:
            first = next(iter(tree_leaves(result)), None)
            # Of a tensor that is picked from or put into, only about as much is touched as is handed over.
            touched = (
                [args[1:], first, first] if name in PICKS else [args[1:], args[-1]] if name in PUTS else [args, result]
            )
            self.counts["bytes"] += sum(
                min(x.nbytes, x.untyped_storage().nbytes()) for x in tree_leaves(touched) if torch.is_tensor(x)
            )
            self.counts["operations"] += operations(name, args, first)
            self.counts["launches"] += 1
            masks = [x for x in tree_leaves(args[1:2]) if torch.is_tensor(x) and x.dtype == torch.bool]
            self.counts["waits"] += name in WAITS or (name.startswith("index") and bool(masks))
        return result


def product_rate(dtype, device):
    square = torch.randn(2048, 2048, dtype=dtype, device=device)
    return 2 * 2048**3 / timed(lambda: inner(square, square), 5)[0]


def copy_rate(device):
    """Bytes read and written per second, at a size that the last cache holds on a CPU."""
    source, target = torch.randn(2, 2**20 if torch.device(device).type == "cpu" else 2**26, device=device)
    return 100 * source.nbytes / timed(lambda: [target.copy_(source) for _ in range(50)], 5)[0]


def rows(options):
    rates, copying = (
        {x: product_rate(x, options.device) for x in (torch.float32, torch.float64)},
        copy_rate(options.device),
    )
    scale = aim(options, 1, 10)
    voice, scene = speech(options, 0, 8000, 40 * scale), scenes.stun_scene(speech(options, 0, 16_000, 120), 16_000)
    pulses, learned = pulse_problem(options, 2000 * scale), learned_problem(voice)
    frames, atoms = dict(programme.problems(options))["4 from 3"]
    units = unit_frames(voice[: 40 * 8000])
    works = {
        "`lasso` by ADMM, pulses + DCT, dense": lambda: lasso(*pulses, penalty=0.03),
        "`lasso` by ADMM, learned atoms, dense": lambda: lasso(*learned, penalty=0.05),
        "`lasso` by ADMM, learned atoms, sparse": lambda: lasso(*learned, penalty=0.5),
        "`omp`, learned atoms": lambda: omp(*learned, n_nonzero=8),
        "learning by ADMM, 40 steps": lambda: list(
            learn_online(minibatches(units, 512, range(40)), OnlineState.of(first_atoms(units, 256)), penalty=0.1)
        ),
        "exact LP, 192 × 600 (float64)": lambda: basis_pursuit(frames, atoms),
        "LP at `tol=0.01`, 192 × 600": lambda: basis_pursuit(frames.float(), atoms.float(), tol=0.01),
        "`pulse`, 2 minutes at 16 kHz": lambda: sepkit.separate(scene.mixture, 16_000, known=scene.examples),
    }
    for name, work in works.items():
        # The compiled active set launches nothing, so the lasso is counted on the route that a GPU takes.
        with mock.patch("sepkit.solvers.l1.choice.suits", lambda _: False):
            seconds = timed(work, 3)[0]
            with Tally() as tally:
                work()
        counts, rate = tally.counts, rates[torch.float64 if "float64" in name else torch.float32]
        shares = counts["operations"] / seconds / rate, counts["bytes"] / seconds / copying
        amounts = counts["operations"] / 1e9, counts["bytes"] / 1e9
        yield name, counts["launches"], counts["waits"], *amounts, round(1000 * seconds), *(f"{x:.0%}" for x in shares)
    peaks = "{:.0f} GFLOP/s; in float64, {:.0f}".format(*(x / 1e9 for x in rates.values())), f"{copying / 1e9:.0f} GB/s"
    yield "the measured rates", "", "", "", "", "", *peaks
