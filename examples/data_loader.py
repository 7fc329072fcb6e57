"""Shuffling and augmentation that do not depend on the number of DataLoader workers.

Each item's noise comes from the stream `fold_in(epoch, index)`, so it does not depend on which
worker loads the item, or on what that worker loaded before.
"""

import hashlib

import torch
from torch.utils.data import DataLoader, Dataset

import isorand


class NoisyCrops(Dataset):
    """Indexed by (epoch, index): an `epoch` attribute would be stale in the workers' copies."""

    def __init__(self, images, rng):
        self.images, self.rng = images, rng

    def __len__(self):
        return len(self.images)

    def __getitem__(self, key):
        epoch, index = key
        rng = self.rng.fold_in(epoch, index)
        top, left = rng.integers(5, size=2).tolist()
        crop = self.images[index, top : top + 12, left : left + 12]
        return rng.normal(crop, 0.1)


def load_epochs(worker_count, seed=42):
    """Return two epochs of data as one tensor."""
    rng = isorand.default_rng(seed, xp=torch, dtype="float32")
    image_rng, shuffle_rng, noise_rng = rng.spawn(3)
    dataset, epochs = NoisyCrops(image_rng.random((64, 16, 16)), noise_rng), []
    for epoch in range(2):
        indices = shuffle_rng.fold_in(epoch).permutation(len(dataset)).tolist()
        keys = [(epoch, index) for index in indices]
        loader = DataLoader(dataset, batch_size=8, sampler=keys, num_workers=worker_count)
        epochs.append(torch.cat(list(loader)))
    return torch.stack(epochs)


if __name__ == "__main__":
    for worker_count in (0, 1, 2):
        digest = hashlib.sha256(load_epochs(worker_count).numpy()).hexdigest()
        print(f"{worker_count} workers: {digest[:16]}")
