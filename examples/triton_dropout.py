"""ReLU and dropout in one Triton kernel, whose mask equals that of `isorand.torch.dropout`.

The backward pass recomputes the mask from the key, so none is stored. It needs an NVIDIA GPU.
"""

import torch
import triton
import triton.language as tl

import isorand
import isorand.torch
import isorand.triton

BLOCK_SIZE = 1024


@triton.jit
def mask_elements(
    out, values, gates, count, stream, p: tl.float64, scale, BLOCK_SIZE: tl.constexpr
):
    """Store `values * scale` where `gates` is positive and the element is kept, and else 0."""
    start = tl.program_id(0).to(tl.int64) * BLOCK_SIZE
    indices = start + tl.arange(0, BLOCK_SIZE)
    value = tl.load(values + indices, indices < count)
    gate = tl.load(gates + indices, indices < count)
    # Eight Bernoulli samples share one block of random words.
    is_dropped = isorand.triton.bernoulli8(stream, start + 8 * tl.arange(0, BLOCK_SIZE // 8), p)
    is_kept = ~tl.reshape(is_dropped, BLOCK_SIZE) & (gate > 0)
    tl.store(out + indices, tl.where(is_kept, value * scale, 0), indices < count)


def launch_kernel(values: torch.Tensor, gates: torch.Tensor, p: float, stream) -> torch.Tensor:
    values, gates = values.contiguous(), gates.contiguous()
    out, count = torch.empty_like(values), values.numel()
    grid, scale = (triton.cdiv(count, BLOCK_SIZE),), 1 / (1 - p) if p < 1 else 0.0
    mask_elements[grid](out, values, gates, count, stream, p, scale, BLOCK_SIZE)
    return out


class ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(context, x, p, key):
        context.p, context.stream = p, isorand.triton.get_stream(key)
        context.save_for_backward(x)
        return launch_kernel(x, x, p, context.stream)

    @staticmethod
    def backward(context, gradient):
        return (
            launch_kernel(gradient, *context.saved_tensors, context.p, context.stream),
            None,
            None,
        )


def main() -> None:
    rng = isorand.default_rng(0)
    for step, dtype in enumerate([torch.float32, torch.bfloat16]):
        key = rng.fold_in("dropout", step)
        x = torch.randn(300, 1001, dtype=dtype, device="cuda", requires_grad=True)
        fused, expected = (
            ReluDropout.apply(x, 0.1, key),
            isorand.torch.dropout(x.relu(), 0.1, key=key),
        )
        assert torch.equal(fused, expected)
        assert torch.equal(*(torch.autograd.grad(y, x, x.detach())[0] for y in (fused, expected)))
        print(f"{dtype}: the outputs and the gradients are equal")


if __name__ == "__main__":
    main()
