import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from biasvar import decompose, mc_dropout, sample_logits
from biasvar.core import memory
from biasvar.core.tiles import Tile

MEASURE_PEAK = """
import threading, time, psutil, torch, biasvar
process, samples = psutil.Process(), []
def sample_memory():
    while True:
        samples.append(process.memory_info().rss)
        time.sleep(0.005)
biasvar.decompose(torch.randn(3, 2, 60))
buffer, baseline = torch.randn(1, 1024, 50_000), process.memory_info().rss
threading.Thread(target=sample_memory, daemon=True).start()
draws = (buffer.mul_(1.3) for _ in range(3))
repr(biasvar.decompose(draws, torch.zeros(1, 1024).long(), return_mixtures=False))
print(max(samples) - baseline)
"""


def test_working_memory_for_1024_tokens_of_50000_classes():
    output = subprocess.run([sys.executable, "-c", MEASURE_PEAK], capture_output=True, text=True, check=True)
    assert 2e8 < int(output.stdout) < 8e8


def test_iterator_draws_are_released():
    references = []

    def generate_draws():
        for _ in range(30):
            assert sum(reference() is not None for reference in references) <= 1
            draw = torch.randn(5, 3)
            references.append(weakref.ref(draw.untyped_storage()))
            yield draw

    assert decompose(generate_draws()).draws == 30


def test_oversized_results_are_refused_before_sampling(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda device: 2e9)
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(2, 1000)), torch.randn(200_000, 2)
    with pytest.raises(MemoryError, match="needs 3.3 GB.*return_mixtures=False"):
        mc_dropout(model, x)
    with pytest.raises(MemoryError, match="needs 80.0 GB.*fewer draws"):
        sample_logits(model, x)
    with pytest.raises(MemoryError, match="return_mixtures=False"):
        decompose(torch.randn(1, 1, 1000).expand(2, 200_000, -1))


def test_available_memory_is_positive():
    assert memory.get_available_memory(torch.device("cpu")) > 1e8


def test_traced_outputs_are_released_before_sampling(monkeypatch):
    references, add_draws = [], Tile.add_draws

    def select_output(logits):
        references.append(weakref.ref(logits.untyped_storage()))
        return logits

    def check_and_add_draws(tile, members):
        assert references and not any(reference() is not None for reference in references)
        add_draws(tile, members)

    monkeypatch.setattr(Tile, "add_draws", check_and_add_draws)
    model = nn.Sequential(nn.Dropout(), nn.Linear(8, 5))
    assert mc_dropout(model, torch.randn(1, 8), output=select_output, draws=4).draws == 4
