"""For tensor parallelism: ranks' layers built in one process, and whole models on real ranks."""

import torch

from tokenmill.autodeploy.choice import choose_factory
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.kernels.launch import forcing_triton
from tokenmill.parallel.ranks import Ranks
from tokenmill.tools.logits import Scorer


class Pretended(Ranks):
    """One of several, which never hears from the others."""

    def __init__(self, index, count):
        self.index, self.count = index, count


def pretended(count):
    return [Pretended(index, count) for index in range(count)]


def make_factory(folder, count, **settings):
    settings = Settings(tensor_parallel_size=count, **settings)
    config = load_config(folder, overrides=settings.hf_overrides, trust_remote_code=False)
    return choose_factory(folder, config, settings)


@torch.inference_mode()
def build_on(ranks, folder, device="cpu", **settings):
    factory = make_factory(folder, ranks.count, **settings)
    return factory.build(torch.device(device), torch.float32, ranks)


@torch.inference_mode()
def logits_on(ranks, folder, ids, settings, device="cpu"):
    """Of each position, on this rank."""
    return Scorer(build_on(ranks, folder, device, **settings), len(ids), 16).logits(ids).cpu()


def kernel_logits_on(ranks, folder, ids, device):
    with forcing_triton(True):
        return logits_on(ranks, folder, ids, {}, device)
