"""What a runner has to do with those of the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenmill.balance.balancer import Balancer
from tokenmill.balance.records import check_writable
from tokenmill.balance.seating import Seatings
from tokenmill.config.balancing import Balancing
from tokenmill.config.settings import Settings
from tokenmill.layers.experts import Experts
from tokenmill.models.base import CausalLM
from tokenmill.models.loading import ModelFactory
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.scheduler.plan import Step


@dataclass(frozen=True)
class Team:
    sharers: Ranks = ALONE  # compute the same tokens, each with its part of the layers
    peers: Ranks = ALONE  # compute other tokens, and exchange them with this rank
    balancer: Balancer | None = None
    announce: Callable[[Step], None] | None = None  # on rank 0: tells the sharers of a step


def load_with_team(
    factory: ModelFactory,
    settings: Settings,
    device: torch.device,
    dtype: torch.dtype,
    ranks: Ranks,
    announce: Callable[[Step], None] | None,
    *,
    sees: bool,
) -> tuple[CausalLM, Team]:
    """This rank's part of the model."""
    exchanges = settings.enable_attention_dp and ranks is not ALONE
    sharers = ALONE if exchanges else ranks
    if not factory.placement:
        return factory.build(device, dtype, sharers, sees=sees), Team(sharers, announce=announce)

    balancing = settings.balancing or Balancing(layer_updates_per_iter=0)  # for the metric
    if balancing.record_path and ranks.index == 0:
        check_writable(Path(balancing.record_path))
    may_change = balancing.layer_updates_per_iter > 0 and ranks is not ALONE
    seatings = Seatings(
        factory.placement, ranks, device, exchanges=exchanges, may_change=may_change
    )
    model = factory.build(device, dtype, sharers, seatings, sees=sees)
    experts = [each for each in model.modules() if isinstance(each, Experts)]
    grouping = experts[0].routing.grouping
    layers = dict(zip(seatings, experts, strict=True))
    balancer = Balancer(seatings, layers, balancing, grouping.groups if grouping else 1)
    return model, Team(sharers, ranks if exchanges else ALONE, balancer, announce)
