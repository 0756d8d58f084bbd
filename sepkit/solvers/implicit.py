"""Give a solver's answer a derivative that does not go through the solver's steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sepkit.solvers.arguments import without_autocast

type Pullback = Callable[..., Sequence[Tensor | None]]
"""From the answer's gradient and the inputs, each input's gradient. Constants at the end may be left out."""


def tracked(*inputs: Tensor) -> bool:
    """Whether a gradient is wanted. Forward mode is refused, because its tangents would be dropped unseen."""
    if any(forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError("sepkit's solvers are differentiable in reverse mode only")
    return torch.is_grad_enabled() and any(x.requires_grad for x in inputs)


def differentiable_as(answer: Tensor, formula: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`answer`, with the derivatives of every order of `formula(*inputs)`, which only a backward pass computes."""

    def pullback(gradient: Tensor, *given: Tensor) -> list[Tensor | None]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep the derivatives partial where one input was computed from another.
            given = tuple(x.view_as(x) for x in given)
            value, wanted = formula(*given), [x for x in given if x.requires_grad]
            found = iter(torch.autograd.grad(value, wanted, gradient.to(value), create_graph=again))
        return [next(found) if x.requires_grad else None for x in given]

    return _Answer.apply(answer, pullback, *inputs)


def differentiable_once(answer: Tensor, name: str, pullback: Pullback, *inputs: Tensor) -> Tensor:
    """`answer`, with this first derivative. Taking a second one raises.

    torch's `once_differentiable` hangs its error on a branch that leads to no input, so `autograd.grad`
    never reaches it, and returns the second derivative of the rest of the graph alone.
    """

    def refuse(*_: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError(f"{name} has no second derivative")

    def guarded(*given: Tensor) -> Sequence[Tensor | None]:
        found = pullback(*(x.detach() for x in given))
        return [_Answer.apply(x, refuse, *given) if x is not None and tracked(*given) else x for x in found]

    return _Answer.apply(answer, guarded, *inputs)


class _Answer(torch.autograd.Function):
    @staticmethod
    def forward(answer: Tensor, pullback: Pullback, *inputs: Tensor) -> Tensor:
        return answer.clone()  # the caller may change it in place, while the pullback needs the original

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pullback = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        found = ctx.pullback(gradient, *inputs)
        return None, None, *found, *[None] * (len(inputs) - len(found))
