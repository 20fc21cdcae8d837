"""Every model with experts, and a way to make them move on every step."""

import numpy as np

from tests.support.latent import write_tiny_deepseek
from tests.support.tiny_models import write_tiny_model
from tokenmill.balance import balancer
from tokenmill.balance.mover import Mover
from tokenmill.models.factory import FAMILIES

MIXTURE_FAMILIES = sorted(name for name, family in FAMILIES.items() if family.mixture)
# The producers' checkpoints that have experts.
QUANTIZED_MIXTURES = [
    "modelopt-mixtral-fp8",
    "modelopt-llama4-fp8",
    "modelopt-qwen3moe-nvfp4",
    "modelopt-deepseekv3-nvfp4-kvfp8",
    "ct-qwen3moe-fp8-dynamic",
    "ct-deepseekv3-fp8-block",
    "hf-qwen3moe-fp8-finegrained",
]
RESTLESS = {
    "num_redundant_experts": 4,
    "step_interval": 1,
    "layer_updates_per_iter": 8,
    "use_async": False,
    "min_gain": 0,
}
moves = []  # in a rank's process: the step of each move that has ended


def write_mixture(folder, family, **overrides):
    """In sizes that four ranks divide, even in groups of 16."""
    if family.startswith("deepseek"):
        sizes = {"intermediate_size": 128, "v_head_dim": 16, "n_shared_experts": 2}
        return write_tiny_deepseek(folder, family.removeprefix("deepseek_"), **sizes | overrides)
    sizes = {"num_experts" if family.startswith("qwen") else "num_local_experts": 8}
    if family == "qwen2_moe":
        sizes["shared_expert_intermediate_size"] = 64
    if family == "llama4_text":
        sizes |= {"intermediate_size": 64, "intermediate_size_mlp": 128}
    return write_tiny_model(folder, family, **sizes | overrides)


def move_at_random(ranks):
    """In place of the planner: a spare slot changes its expert, and two slots swap theirs."""
    random = np.random.default_rng(0)

    def shuffled(slots, load, **_):
        new = slots.copy()
        if len(spare := np.flatnonzero(np.bincount(slots)[slots] > 1)):
            new[random.choice(spare)] = random.choice(slots)
        pair = random.choice(len(slots), 2, replace=False)
        new[pair] = new[pair[::-1]]
        return new if (new != slots).any() else shuffled(slots, load)

    balancer.improve = shuffled
    note_moves(ranks)


def note_moves(_):
    start, step, steps = Mover.start, balancer.Balancer.step, [0]

    def counting_step(self):
        steps[0] += 1
        step(self)

    def noting_start(self, changes):
        transfer = start(self, changes)
        return type(transfer)(transfer.is_done, lambda: (transfer.finish(), moves.append(steps[0])))

    Mover.start, balancer.Balancer.step = noting_start, counting_step
