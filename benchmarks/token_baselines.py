"""Token samplers to compare with: FlashInfer's on a GPU, and plain PyTorch on a CPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compound import sample_tokens_by_sorting

Call = Callable[[], torch.Tensor]
# The seed and the step of each row, or None for one stream.
RowStreams = tuple[torch.Tensor, torch.Tensor] | None


class FlashInferBaseline:
    """Calls the compiled module behind `flashinfer.sampling`, with that API's defaults."""

    name = "FlashInfer"

    def __init__(self, library_path: Path | None, device: str) -> None:
        import tvm_ffi

        if library_path:
            self._module = tvm_ffi.load_module(str(library_path.resolve()))
        else:
            from flashinfer.jit.sampling import gen_sampling_module

            self._module = gen_sampling_module().build_and_load()
        self._use_torch_stream = tvm_ffi.use_torch_stream
        self._workspace = torch.empty(2**20, dtype=torch.uint8, device=device)

    def _launch_kernel(self, name: str, *arguments: Any) -> None:
        with self._use_torch_stream():
            getattr(self._module, name)(*arguments)

    @staticmethod
    def _get_random_arguments(streams: RowStreams) -> tuple[Any, ...]:
        """Return `deterministic`, then the seed and the offset, each as an array and a scalar."""
        seeds, steps = streams or (None, None)
        return True, seeds, 0, steps, 0

    def _sample_probabilities(
        self, logits: torch.Tensor, temperature: float, filters: dict[str, Any], streams: RowStreams
    ) -> torch.Tensor:
        logits = logits.float()  # its kernels read only float32
        probabilities = torch.empty_like(logits)
        self._launch_kernel(
            "softmax", self._workspace, logits, probabilities, None, temperature, True
        )
        tokens, is_valid = (logits.new_empty(len(logits), dtype=x) for x in (torch.int, torch.bool))
        name = "_".join([*filters, "sampling_from_probs"])
        settings = [x for value in filters.values() for x in (None, float(value))]
        random_arguments = self._get_random_arguments(streams)
        self._launch_kernel(
            name, probabilities, tokens, is_valid, None, *settings, *random_arguments
        )
        return tokens

    def _sample_logits(
        self, logits: torch.Tensor, temperature: float, streams: RowStreams
    ) -> torch.Tensor:
        tokens = logits.new_empty(len(logits), dtype=torch.int)
        arguments = logits.float() / temperature, tokens, None
        self._launch_kernel(
            "sampling_from_logits", *arguments, *self._get_random_arguments(streams)
        )
        return tokens

    def create_sampling_calls(
        self, logits: torch.Tensor, temperature: float, filters: dict[str, Any], streams: RowStreams
    ) -> list[Call]:
        """With both top-k and top-p this is its joint filter, the faster of its two orders."""
        calls: list[Call] = [
            partial(self._sample_probabilities, logits, temperature, filters, streams)
        ]
        if not filters:
            calls.append(partial(self._sample_logits, logits, temperature, streams))
        return calls

    def create_verification_call(
        self, draft_tokens: torch.Tensor, draft: torch.Tensor, target: torch.Tensor
    ) -> Call:
        draft_tokens = draft_tokens.int()
        counters = [draft_tokens.new_zeros(len(draft)) for _ in range(2)]

        def verify_tokens() -> torch.Tensor:
            tokens = draft_tokens.new_empty(target.shape[:2])
            arguments = draft, draft_tokens, target, tokens, *counters
            random_arguments = self._get_random_arguments(None)
            self._launch_kernel("chain_speculative_sampling", *arguments, *random_arguments)
            return tokens

        return verify_tokens


class TorchBaseline:
    name = "PyTorch"

    def create_sampling_calls(
        self, logits: torch.Tensor, temperature: float, filters: dict[str, Any], _: RowStreams
    ) -> list[Call]:
        def sample_tokens() -> torch.Tensor:
            if "top_p" in filters:
                top_k, top_p = filters.get("top_k", 0), filters["top_p"]
                return sample_tokens_by_sorting(logits.float(), temperature, top_k, top_p)
            weights = (logits.float() / temperature).softmax(1)
            if "min_p" in filters:
                weights *= weights >= filters["min_p"] * weights.amax(1, keepdim=True)
            return torch.multinomial(weights, 1)

        return [sample_tokens]

    def create_verification_call(
        self, draft_tokens: torch.Tensor, draft: torch.Tensor, target: torch.Tensor
    ) -> Call:
        rows, draft_length = torch.arange(len(draft)), draft_tokens.shape[1]

        def verify_tokens() -> torch.Tensor:
            q, p = (x.gather(2, draft_tokens[..., None])[..., 0] for x in (draft, target))
            counts = (torch.rand_like(q) * q < p).cumprod(1).sum(1)
            is_rejected = (counts < draft_length)[:, None]
            subtracted = draft[rows, counts.clamp(max=draft_length - 1)] * is_rejected
            residual = (target[rows, counts] - subtracted).clamp_(min=0)
            tokens = torch.nn.functional.pad(draft_tokens, (0, 1))
            tokens.masked_fill_(torch.arange(draft_length + 1) > counts[:, None], -1)
            return tokens.scatter_(1, counts[:, None], torch.multinomial(residual, 1))

        return verify_tokens
