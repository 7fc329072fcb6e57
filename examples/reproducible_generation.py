"""Hugging Face's `generate`, where a request's completion does not depend on its batch.

    python examples/reproducible_generation.py cpu
    python examples/reproducible_generation.py cuda

It needs `transformers`, and downloads distilbert/distilgpt2 (350 MB) on first use.
"""

import sys
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

import isorand

MODEL_NAME = "distilbert/distilgpt2"


class Request(NamedTuple):
    prompt: str
    seed: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


REQUESTS = [
    Request("The oldest lighthouse on the coast", seed=1),
    Request("To make bread, first", seed=2, temperature=0.7, top_p=0.9),
    Request("In 1905, a clerk at the patent office in Bern", seed=3, top_k=50),
    Request("Dear Sir,", seed=4, temperature=1.2, min_p=0.05),
]


class RequestSampler(LogitsProcessor):
    """Draws each row's token from the stream of its request's seed and step.

    It masks all other tokens, so call `generate` with `do_sample=False`.
    """

    def __init__(self, requests, prompt_length, device):
        self.rng = isorand.default_rng(0, xp=torch, device=device)
        self.prompt_length = prompt_length
        self.seeds = torch.tensor([x.seed for x in requests], device=device)
        self.settings = {
            name: torch.tensor([getattr(x, name) for x in requests], device=device)
            for name in ("temperature", "top_k", "top_p", "min_p")
        }

    def __call__(self, input_ids, scores):
        step = input_ids.shape[1] - self.prompt_length
        tokens = self.rng.fold_in(self.seeds, step).categorical(logits=scores, **self.settings)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


def load_model(device):
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(MODEL_NAME).to(device), tokenizer


def complete_requests(model, tokenizer, requests, max_token_count=24):
    """Return the completion of each request, from one batched call of `generate`."""
    prompts = [x.prompt for x in requests]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    prompt_length = inputs.input_ids.shape[1]
    sequences = model.generate(
        **inputs,
        logits_processor=[RequestSampler(requests, prompt_length, model.device)],
        do_sample=False,
        max_new_tokens=max_token_count,
        pad_token_id=tokenizer.pad_token_id,
    )
    return tokenizer.batch_decode(sequences[:, prompt_length:], skip_special_tokens=True)


if __name__ == "__main__":
    model, tokenizer = load_model(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    completions = complete_requests(model, tokenizer, REQUESTS)
    for request, completion in zip(REQUESTS, completions, strict=True):
        is_equal = complete_requests(model, tokenizer, [request]) == [completion]
        print(f"{request.prompt + completion!r}\n  same alone and in the batch: {is_equal}")
