"""Making compiled graphs call ATen's random operators as eager code does, and in the same order."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch

from isorand._core.integrations.torch.aten_kernels import Kernel, replace_attribute

_DECOMPOSITION_KEYS = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd


def _decompose_bernoulli(p: torch.Tensor, *, generator: torch.Generator | None = None) -> Any:
    out = torch.empty_like(p, memory_format=torch.contiguous_format)
    return out.bernoulli_(p, generator=generator)


def _decompose_like(method_name: str, x: Any, *bounds: int, **options: Any) -> Any:
    return getattr(torch.empty_like(x, **options), method_name)(*bounds)


def _get_decompositions() -> dict[Any, Kernel]:
    """Return replacements for decompositions that Inductor applies even with `fallback_random`.

    Its `bernoulli` calls `rand`, and in PyTorch 2.11 its `rand_like` draws in memory order.
    """
    aten = torch.ops.aten
    return {
        aten.bernoulli.default: _decompose_bernoulli,
        aten.rand_like.default: partial(_decompose_like, "uniform_"),
        aten.randn_like.default: partial(_decompose_like, "normal_"),
        aten.randint_like.default: partial(_decompose_like, "random_"),
        aten.randint_like.low_dtype: partial(_decompose_like, "random_"),
    }


class _RandomOperatorSet:
    """The operators that common subexpression elimination must not merge.

    PyTorch's list omits `uniform`, `exponential` and others, which Inductor otherwise decomposes.
    """

    def __contains__(self, target: object) -> bool:
        return isinstance(target, torch._ops.OpOverloadPacket) and any(
            torch.Tag.nondeterministic_seeded in getattr(target, name).tags
            for name in target.overloads()
        )


def _is_random_node(node: Any) -> bool:
    overload = getattr(node.node, "op_overload", None)
    return torch.Tag.nondeterministic_seeded in getattr(overload, "tags", ())


def _chain_random_nodes(nodes: list[Any]) -> list[Any]:
    """Make each random operator in Inductor's schedule depend on the previous one."""
    weak_dependency = import_module("torch._inductor.dependencies").WeakDep
    random_nodes = list(filter(_is_random_node, nodes))
    for previous, node in pairwise(random_nodes):
        output_name = next(iter(node.get_buffer_names()))
        for name in previous.get_buffer_names():
            node.add_fake_dep(weak_dependency(name, output_name, is_fake=True))
    if random_nodes:
        random_nodes[0].scheduler.compute_ancestors()
    return nodes


def _create_ordering_pass(user_pass: Kernel | None) -> Any:
    """Inductor caches a graph only if its passes are instances of `CustomGraphPass`."""
    if user_pass is not None:
        return lambda nodes: user_pass(_chain_random_nodes(nodes))
    base_class: Any = import_module("torch._inductor.custom_graph_pass").CustomGraphPass

    class OrderingPass(base_class):  # type: ignore[misc]
        __call__ = staticmethod(_chain_random_nodes)

        def uuid(self) -> str:
            return "isorand-chain-random-nodes-1"

    return OrderingPass()


def _clear_compiler_caches() -> None:
    """Inductor's kernels contain its own generator, and Dynamo has no guard on the override."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()
    # `run_decompositions` raises if this cache disagrees with the registered decompositions.
    if export_utilities := sys.modules.get("torch._export.utils"):
        export_utilities._collect_all_valid_cia_ops_for_aten_namespace.cache_clear()


@contextmanager
def configure_compiler(is_fused: bool) -> Iterator[None]:
    compiler, inductor = map(import_module, ("torch.compiler.config", "torch._inductor.config"))
    # On import, Inductor copies every composite decomposition, and would keep or reject ours.
    import_module("torch._inductor.decomposition")
    settings = [
        (compiler, "cache_key_tag", f"{compiler.cache_key_tag}+isorand{'-fused' * is_fused}"),
        (inductor, "fallback_random", True),
        (inductor, "reorder_for_locality", False),
    ]
    if torch.__version__ < (2, 13):  # from that version, `fallback_random` preserves the order
        ordering_pass = _create_ordering_pass(inductor._pre_fusion_custom_pass)
        settings.append((inductor, "_pre_fusion_custom_pass", ordering_pass))
    with ExitStack() as stack:
        for config, name, value in settings:
            stack.enter_context(replace_attribute(config, name, value))
            if torch.__version__ >= (2, 12):  # an assignment may apply to one thread only
                stack.enter_context(replace_attribute(config._config[name], "default", value))
        graph_utilities = import_module("torch._functorch.compile_utils")
        stack.enter_context(replace_attribute(graph_utilities, "rand_ops", _RandomOperatorSet()))
        for overload, decomposition in _get_decompositions().items():
            stack.callback(overload._dispatch_cache.clear)
            for key in _DECOMPOSITION_KEYS:
                overload.py_impl(key)(decomposition)
                stack.callback(overload.py_kernels.pop, key)
        _clear_compiler_caches()
        stack.callback(_clear_compiler_caches)
        yield
