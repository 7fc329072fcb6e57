"""A reduction of 1e14 samples: its memory, its progress bar, and Ctrl-C."""

import io
import os
import signal
import sys
import threading
import tracemalloc

import pytest
from helpers.reduction_cases import assert_same_moments, sample_walk
from helpers.user_samplers import sample_shifted_gamma

import isorand
from isorand._core.dispatch import reductions

CALLS = {
    "moments": ("compute_moments", (sample_shifted_gamma, 1.5, 0.0), {}),
    "histogram": ("compute_histogram", (sample_shifted_gamma, 1.5, 0.0), {"range": (0, 1)}),
    "paths": ("compute_moments", (sample_walk, 100), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_sigint_restores_offset(device, name, monkeypatch):
    monkeypatch.setattr(reductions, "GPU_GROUP_COUNT", 2**7)  # so that a slow GPU stops soon too
    (method_name, arguments, options), rng = CALLS[name], device.create_rng(threads=2)
    method = getattr(rng, method_name)
    method(*arguments, sample_count=5, **options)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    # A shell starts a background job with SIGINT ignored, and this draw would never end.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            method(*arguments, sample_count=1e14, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous_handler)
        tracemalloc.stop()
    assert peak_bytes < 2**26
    assert rng.offset == 5
    reference = isorand.default_rng(0)
    reference.offset = 5
    actual, expected = (x.compute_moments(sample_walk, 3, sample_count=9) for x in (rng, reference))
    assert_same_moments(actual, expected)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream_class", [Terminal, io.StringIO])
def test_progress_bar_needs_terminal(monkeypatch, stream_class):
    monkeypatch.setattr(sys, "stderr", stream := stream_class())
    monkeypatch.setattr(reductions, "_PROGRESS_DELAY_SECONDS", 0)
    isorand.default_rng(0, threads=1).compute_moments(sample_walk, 1, sample_count=500_000)
    assert ("/500k" in stream.getvalue()) == (stream_class is Terminal)
    assert stream_class is Terminal or not stream.getvalue()
