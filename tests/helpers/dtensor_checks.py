"""Checks of DTensor sampling, with one process per rank communicating over the loopback interface.

PYTHONPATH=tests python -m helpers.dtensor_checks STORE_PATH DEVICE WORLD_SIZE
"""

import os
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import isorand
from helpers.arrays import assert_bitwise_equal
from isorand.torch import dropout, init


def check_placements(mesh, layouts):
    for shape in [(12, 8), (7, 5), (1, 3), (0, 4)]:
        for layout in layouts:
            rng, reference_rng = isorand.default_rng(1), isorand.default_rng(1)
            out = distribute_tensor(torch.zeros(shape), mesh, layout, src_data_rank=None)
            assert rng.normal(out=out) is out
            global_tensor = reference_rng.normal(out=torch.empty(shape))
            expected = distribute_tensor(global_tensor, mesh, layout, src_data_rank=None)
            assert_bitwise_equal(out.to_local(), expected.to_local())
            assert init.orthogonal_(out, 2, rng) is out
            init.orthogonal_(global_tensor, 2, reference_rng)
            expected = distribute_tensor(global_tensor, mesh, layout, src_data_rank=None)
            assert_bitwise_equal(out.to_local(), expected.to_local())
            assert rng.offset == reference_rng.offset


def check_parameters(mesh):
    rng, loc = isorand.default_rng(1), torch.arange(35.0, device=mesh.device_type).view(7, 5)
    out, scale = distribute_tensor(torch.zeros_like(loc), mesh, [Shard(0)]), [[i] for i in range(7)]
    for loc_argument, reference_loc in (
        (distribute_tensor(loc, mesh, [Shard(0)]), loc),
        (loc[2], loc[2]),
    ):
        rng.seed(1)
        expected = isorand.default_rng(1).normal(reference_loc, scale, out=torch.empty_like(loc))
        assert_bitwise_equal(rng.normal(loc_argument, scale, out=out).full_tensor(), expected)
    for call, message in [
        (lambda: rng.normal(out=DTensor.from_local(loc, mesh, [Partial()])), "or replicated"),
        (lambda: rng.normal(distribute_tensor(loc, mesh, [Shard(1)]), out=out), "placed as out"),
        (
            lambda: init.orthogonal_(DTensor.from_local(loc, mesh, [Partial()]), generator=rng),
            "or replicated",
        ),
        (lambda: rng.normal(loc[:2], out=out), "must broadcast"),
        (lambda: rng.normal(0, -1, out=out), "scale must"),
        (lambda: rng.normal(size=(7, 5), shard=0, out=out), "its own shard"),
        (lambda: rng.dirichlet([1] * 5, out=out), "elementwise"),
        (lambda: dropout(out), "distributed"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert rng.offset == 35
    for fill_tensor in (lambda: rng.normal(out=out), lambda: init.orthogonal_(out)):
        loss = (nn.Parameter(out.clone()) * out).sum()
        fill_tensor()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def check_model_initialization(mesh):
    def initialize_weights(is_sharded):
        with torch.device("meta"):
            network = nn.Sequential(
                nn.Linear(9, 14), nn.Linear(14, 7), nn.Linear(7, 3), nn.Linear(3, 1)
            )
        if is_sharded:
            parallelize_module(
                network, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
            )
            fully_shard(network, mesh=mesh["dp"])
        network.to_empty(device=mesh.device_type)
        torch.manual_seed(5)
        initializers = (
            init.kaiming_uniform_,
            init.xavier_normal_,
            init.trunc_normal_,
            init.orthogonal_,
        )
        for layer, initializer in zip(network, initializers, strict=True):
            initializer(layer.weight), init.uniform_(layer.bias)
        return [p.full_tensor() if is_sharded else p for p in network.parameters()]

    for actual, expected in zip(initialize_weights(True), initialize_weights(False), strict=True):
        assert_bitwise_equal(actual, expected)


def run_rank(rank, store_path, device, world_size):
    backend = "gloo" if device == "cpu" else "nccl"
    distributed.init_process_group(
        backend, f"file://{store_path}", rank=rank, world_size=world_size
    )
    mesh_1d = init_device_mesh(device, (world_size,))
    side_length = int(world_size**0.5)
    mesh_2d = init_device_mesh(device, (side_length, side_length), mesh_dim_names=("dp", "tp"))
    placements_1d = [[Shard(0)], [Shard(1)], [Replicate()], [_StridedShard(0, split_factor=2)]]
    check_placements(mesh_1d, placements_1d)
    # With four ranks, this mesh excludes the last one.
    check_placements(DeviceMesh(device, list(range(world_size))[:3]), placements_1d[:3])
    check_placements(mesh_2d, [a + b for a in placements_1d for b in placements_1d[:3]])
    check_parameters(mesh_1d)
    check_model_initialization(mesh_2d)
    distributed.barrier()
    distributed.destroy_process_group()
    os.write(1, b"agreed\n")


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    store_path, device, world_size = *sys.argv[1:3], int(sys.argv[3])
    torch.multiprocessing.start_processes(
        run_rank, (store_path, device, world_size), world_size, start_method="fork"
    )
