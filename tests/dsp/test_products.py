import pytest
import torch

from sepkit.dsp.products import inner


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x.repeat(1, 1, 2)[..., :90]])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_large_product_is_right_in_any_layout_and_has_a_gradient(layout, tracked):
    rows, others = layout(torch.randn(2, 200, 90)).requires_grad_(tracked), layout(torch.randn(1, 300, 90))
    product = inner(rows, others)
    torch.testing.assert_close(product, (rows.double() @ others.double().mT).float(), atol=1e-4, rtol=0)
    if tracked:
        torch.testing.assert_close(
            torch.autograd.grad(product.sum(), rows)[0], others.sum(1).expand_as(rows), atol=1e-4, rtol=0
        )


def test_the_fast_matrix_product_is_the_matrix_product(device):
    rows, others = torch.randn(2, 700, 64).to(device), torch.randn(300, 64).to(device)
    torch.testing.assert_close(inner(rows, others), rows @ others.T, atol=1e-4, rtol=0)
