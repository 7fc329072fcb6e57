"""examples/reproducible_generation.py, and token stability, with the real model."""

import runpy

import pytest
import torch
from helpers.token_reference import FILTER_SETTINGS, assert_changes_are_bounded

import isorand

pytestmark = pytest.mark.network


@pytest.fixture(scope="module")
def example(request):
    pytest.importorskip("transformers")
    return runpy.run_path(request.config.rootpath / "examples/reproducible_generation.py")


@pytest.fixture(scope="module")
def model_and_tokenizer(example):
    with pytest.MonkeyPatch.context() as patch:
        # The client overflows on a timeout of more than 2^31 ms, which an environment may set.
        patch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 300)
        return example["load_model"]("cpu")


def test_completion_is_independent_of_batch(example, model_and_tokenizer):
    def get_completions(requests):
        return example["complete_requests"](*model_and_tokenizer, requests, max_token_count=12)

    requests = example["REQUESTS"]
    alone = [get_completions([request])[0] for request in requests]
    # The longer prompt changes the padding, and has the seed of another request.
    extra = requests[0]._replace(prompt="One, two, three. " * 5)
    reseeded = requests[0]._replace(seed=99)
    *reversed_completions, _, reseeded_completion = get_completions(
        [*requests[::-1], extra, reseeded]
    )
    assert reversed_completions[::-1] == alone
    assert reseeded_completion != alone[0]


def test_generate_matches_decoding_loop(example, model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    request = example["REQUESTS"][1]
    tokens = prompt = tokenizer(request.prompt).input_ids
    for step in range(4):
        with torch.no_grad():
            logits = model(torch.tensor([tokens])).logits[0, -1].numpy()
        rng = isorand.default_rng(0).fold_in(request.seed, step)
        settings = {"temperature": request.temperature, "top_p": request.top_p}
        tokens = [*tokens, rng.categorical(logits=logits, **settings)]
    completions = example["complete_requests"](model, tokenizer, [request], max_token_count=4)
    assert completions == [tokenizer.decode(tokens[len(prompt) :])]


@pytest.mark.parametrize("filter_name", FILTER_SETTINGS)
def test_rounded_model_logits_change_few_tokens(model_and_tokenizer, filter_name):
    model, tokenizer = model_and_tokenizer
    inputs = tokenizer("The committee met on Tuesday to discuss the", return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits[0]
    pair = logits.numpy(), logits.half().float().numpy()
    assert assert_changes_are_bounded(*pair, FILTER_SETTINGS[filter_name], 10_000) > 0
