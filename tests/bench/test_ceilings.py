import itertools

import pytest
import torch

from tokenmill.bench import ceilings
from tokenmill.kernels.bandwidth import BLOCK_SIZE, block_sums
from tokenmill.kernels.launch import posing_as


def test_the_read_kernel_reads_every_element(kernel_device):
    blocks = torch.randint(1, 9, (5, BLOCK_SIZE), device=kernel_device).float()

    assert block_sums(blocks).tolist() == [sum(row) for row in blocks.tolist()]


def test_a_ceiling_is_the_work_over_the_fastest_run(monkeypatch):
    ticks = itertools.accumulate(itertools.cycle([0, 4, 0, 2]))  # runs take 4 s and 2 s by turns
    clock = type("Clock", (), {"perf_counter": staticmethod(lambda: next(ticks))})
    monkeypatch.setattr(ceilings, "time", clock)
    monkeypatch.setattr(ceilings, "CPU_READ_BYTES", 1 << 20)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)

    measured = ceilings.measure_ceilings(torch.device("cpu"), ["float32", "float32"])

    assert measured.read == (1 << 20) / 2
    assert measured.matmul == {"float32": 1024**3}


def test_before_ada_no_fp8_matmul_is_timed(monkeypatch):
    monkeypatch.delattr(torch, "_scaled_mm")
    monkeypatch.setattr(ceilings, "REPEATS", 2)
    monkeypatch.setattr(ceilings, "CPU_READ_BYTES", 1 << 20)
    with posing_as(80):
        assert ceilings.measure_ceilings(torch.device("cpu"), ["fp8"]).matmul["fp8"] > 0


@pytest.mark.gpu
def test_measuring_on_a_gpu_gives_its_memory_back():
    formats = {"bfloat16", "float16", "fp8"}
    before = torch.cuda.memory_reserved()

    measured = ceilings.measure_ceilings(torch.device("cuda"), formats)

    assert measured.matmul.keys() == formats
    assert torch.cuda.memory_reserved() - before < 256 << 20  # cuBLAS keeps a workspace
