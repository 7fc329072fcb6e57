"""A variational autoencoder with a Dirichlet latent vector, trained through `rng.dirichlet`.

Each 4x4 image is a noisy mixture of four horizontal bars, and the latent vector holds their
proportions. The data, the initial weights and the latent noise all come from one seed.

python examples/vae.py --device cuda
"""

import argparse

import torch
from torch import nn
from torch.distributions import Dirichlet, kl_divergence

import isorand
from isorand.torch import init

BAR_COUNT, PIXEL_COUNT, BATCH_SIZE = 4, 16, 256
PRIOR_ALPHA, NOISE_SCALE = 0.3, 0.1


def sample_images(rng):
    proportions = rng.dirichlet([PRIOR_ALPHA] * BAR_COUNT, BATCH_SIZE)
    return rng.normal(proportions.repeat_interleave(PIXEL_COUNT // BAR_COUNT, 1), NOISE_SCALE)


def train_model(device, step_count, seed=0):
    """Return each step's negative ELBO, without the likelihood's constant."""
    rng = isorand.default_rng(seed, xp=torch, device=device, dtype="float32")
    encoder = nn.Sequential(nn.Linear(PIXEL_COUNT, 32), nn.ReLU(), nn.Linear(32, BAR_COUNT))
    decoder = nn.Linear(BAR_COUNT, PIXEL_COUNT)
    parameters = list(nn.ModuleList([encoder, decoder]).to(device).parameters())
    for parameter in parameters:
        init.normal_(parameter, std=0.1, generator=rng)
    prior = Dirichlet(torch.full((BAR_COUNT,), PRIOR_ALPHA, device=device))
    optimizer, losses = torch.optim.Adam(parameters, lr=0.02), []
    for _ in range(step_count):
        images = sample_images(rng)
        alpha = encoder(images).clamp(-6, 6).exp()
        latents = rng.dirichlet(alpha)  # differentiable, because alpha requires grad
        squared_error = (decoder(latents) - images).square().sum(1)
        divergence = kl_divergence(Dirichlet(alpha), prior)
        loss = (squared_error / (2 * NOISE_SCALE**2) + divergence).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for step, loss in list(enumerate(train_model(parser.parse_args().device, 501)))[::100]:
        print(f"step {step:3}: negative ELBO {loss:.1f}")
