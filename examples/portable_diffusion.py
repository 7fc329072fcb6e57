"""A small diffusion model in ordinary PyTorch, with the same random numbers on every device.

    python examples/portable_diffusion.py cpu
    python examples/portable_diffusion.py cuda

Both print the same digests. The only change to the script is the call of `override_random_ops`.
"""

import hashlib
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import isorand.torch

TIMESTEP_COUNT = 100


def train_denoiser(device, epoch_count=2):
    """Return the random tensors of a training run by name, and its losses."""
    torch.manual_seed(0)
    points = torch.randint(2, (256, 2)) * 2 - 1 + 0.125 * torch.randn(256, 2)
    loader = DataLoader(points, batch_size=64, shuffle=True)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(3, 64), nn.Softplus(), nn.Dropout(0.1), nn.Linear(64, 2))
        signal_levels = torch.linspace(0.999, 0.01, TIMESTEP_COUNT)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    records = {"weights": [x.detach().clone() for x in model.parameters()]}
    records |= {"batches": [], "timesteps": [], "noise": [], "masks": []}
    model[2].register_forward_hook(lambda _, __, output: records["masks"].append(output != 0))
    losses = []
    for _ in range(epoch_count):
        for batch in loader:
            batch = batch.to(device)
            timesteps = torch.randint(TIMESTEP_COUNT, (len(batch), 1), device=device)
            noise, level = torch.randn_like(batch), signal_levels[timesteps]
            noisy_batch = level.sqrt() * batch + (1 - level).sqrt() * noise
            loss = nn.functional.mse_loss(model(torch.cat([noisy_batch, level], 1)), noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            for name, tensor in (("batches", batch), ("timesteps", timesteps), ("noise", noise)):
                records[name].append(tensor)
    return records, losses


if __name__ == "__main__":
    isorand.torch.override_random_ops()  # the one line

    records, losses = train_denoiser(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    for name, tensors in records.items():
        digest = hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in tensors))
        print(f"{name}: {digest.hexdigest()[:16]}")
    print(f"final loss: {losses[-1]:.3f}")
