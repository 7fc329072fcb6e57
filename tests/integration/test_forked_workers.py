"""Reseeding after a fork, and reproducibility across data loader workers."""

import runpy

import pytest
from helpers.subprocesses import run_python


def test_fork_reseeds_only_unseeded_generators():
    code = """
import copy, isorand, json, numpy as np, os, pickle
from isorand import default_rng
generators = {name: default_rng() for name in ("unseeded", "reseeded", "restored", "moved")}
generators |= {"seeded": default_rng(1), "entropy_reseeded": default_rng(1)}
generators |= {"folded": default_rng(1).fold_in(2)}
generators |= {"child": default_rng().spawn(1)[0], "copy": copy.deepcopy(generators["unseeded"])}
generators["reseeded"].seed(1), generators["entropy_reseeded"].seed()
generators["restored"].state, generators["moved"].offset = default_rng().state, 5
draws = {name: rng.random for name, rng in generators.items()}
draws["legacy"] = np.random.RandomState(default_rng().bit_generator).rand
for name, seed in (("plan", None), ("seeded plan", 1)):
    plan = isorand.Plan("random", size=1, dtype="float64", seed=seed)
    draws[name] = lambda plan=plan: plan.run(np.empty(1))[0]
def draw_all():
    return {name: draw() for name, draw in draws.items()}
draw_all(), draw_all()
results = []
for _ in range(2):
    read_fd, write_fd = os.pipe()
    if not os.fork():
        os.write(write_fd, json.dumps(draw_all()).encode())
        os._exit(0)
    os.wait()
    results.append(json.loads(os.read(read_fd, 10**4)))
results.append(draw_all())
for distinct_count in (1, 3):
    names = [name for name in draws if len({r[name] for r in results}) == distinct_count]
    print(*sorted(names), sep=",")
"""
    assert run_python(code, timeout=120).splitlines() == [
        "folded,reseeded,restored,seeded,seeded plan",
        "child,copy,entropy_reseeded,legacy,moved,plan,unseeded",
    ]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_data_loader_example_is_independent_of_worker_count(project_root):
    load_epochs = runpy.run_path(project_root / "examples/data_loader.py")["load_epochs"]
    expected = load_epochs(0)
    assert all(load_epochs(worker_count).equal(expected) for worker_count in (1, 3))
    assert len(expected.flatten(0, 1).unique(dim=0)) == 2 * 64
