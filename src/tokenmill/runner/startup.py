"""From settings to a warm runner: load, compile, measure, size the cache, capture."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, replace

import torch

from tokenmill.config.settings import Settings
from tokenmill.kernels.launch import compiling_in_parallel
from tokenmill.layers.exchange import most_tokens_in_parcels
from tokenmill.media.recipes.base import Recipe
from tokenmill.models.base import CausalLM
from tokenmill.models.loading import ModelFactory
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.runner import memory
from tokenmill.runner.capacity import (
    Capacity,
    fit_to_budget,
    longest_in_pages,
    wanted_capacity,
    with_modest_tables,
)
from tokenmill.runner.device import sparing_openmp
from tokenmill.runner.drafting.plan import Drafting, DraftPlan
from tokenmill.runner.drafting.runner import DraftingRunner
from tokenmill.runner.encoder import EncoderPlan
from tokenmill.runner.kv_cache import CacheLayout
from tokenmill.runner.memory import Needs, gib
from tokenmill.runner.runner import LOGIT_ROWS, Runner
from tokenmill.runner.team import Team, load_with_team
from tokenmill.runner.timing import PhaseTimer
from tokenmill.scheduler.plan import Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    runner: Runner
    layout: CacheLayout
    memory_budget: int | None  # on a GPU: the most that this engine will take


@dataclass(frozen=True)
class _Loaded:
    """All that a runner is made of, but its capacity."""

    model: CausalLM
    team: Team
    layout: CacheLayout
    vocab_size: int
    sight: EncoderPlan | None
    drafting: Drafting | None

    def runner(self, capacity: Capacity) -> Runner:
        parts = self.model, self.layout, capacity, self.vocab_size, self.team, self.sight
        return DraftingRunner(*parts, self.drafting) if self.drafting else Runner(*parts)


def start_runner(
    factory: ModelFactory,
    settings: Settings,
    *,
    recipe: Recipe | None,
    drafts: DraftPlan | None,
    device: torch.device,
    dtype: torch.dtype,
    vocab_size: int,
    timer: PhaseTimer,
    ranks: Ranks,
    announce: Callable[[Step], None] | None,
) -> Started:
    """All ranks end up with the same capacity and the same graphs."""
    wanted = wanted_capacity(settings, factory.longest_context, device)
    wanted = replace(wanted, max_drafts=drafts.max_drafts if drafts else 0)
    wanted = Capacity(*_least(ranks, *astuple(wanted)))

    def load() -> _Loaded:
        sees = recipe is not None
        model, team = load_with_team(factory, settings, device, dtype, ranks, announce, sees=sees)
        sizes = wanted.max_num_batched_tokens, wanted.max_model_len
        sight = EncoderPlan.of(recipe, model, settings, *sizes) if recipe else None
        drafting = drafts.load(model) if drafts else None
        draft_cache = drafting.cache_spec if drafting else None
        layout = CacheLayout(model.cache_specs, settings.block_size, draft_cache)
        return _Loaded(model, team, layout, vocab_size, sight, drafting)

    if device.type == "cuda":
        return _start_on_gpu(load, wanted, settings, ranks, timer)
    weights = factory.least_weight_bytes(dtype) * ranks.on_this_machine // ranks.count
    memory.check_fits_in_ram(weights)
    return _start_on_cpu(load, wanted, settings, ranks, timer)


def _start_on_cpu(
    load: Callable[[], _Loaded],
    wanted: Capacity,
    settings: Settings,
    ranks: Ranks,
    timer: PhaseTimer,
) -> Started:
    memory.keep_freed_ram()
    with sparing_openmp():  # steps will run in another thread
        loaded = load()
        timer.mark("weights")
        [budget] = _least(ranks, memory.cpu_cache_budget(settings, ranks.on_this_machine))
        wanted = with_modest_tables(wanted, loaded.layout, settings)
        capacity = fit_to_budget(wanted, loaded.layout, budget, settings)
        return Started(loaded.runner(capacity), loaded.layout, None)


def _start_on_gpu(
    load: Callable[[], _Loaded],
    wanted: Capacity,
    settings: Settings,
    ranks: Ranks,
    timer: PhaseTimer,
) -> Started:
    if memory.held_bytes():
        gc.collect()  # an earlier engine's memory, if freed later, would upset the measurements
    before = memory.held_bytes()
    loaded = load()
    team, layout = loaded.team, loaded.layout
    weights = memory.held_bytes() - before
    timer.mark("weights")
    wanted = with_modest_tables(wanted, layout, settings)
    is_eager = settings.enforce_eager or not (ranks.fits_in_graphs and loaded.model.fits_in_graphs)
    graph_tokens = 0 if is_eager else settings.max_cudagraph_capture_size
    if team.peers is not ALONE:
        graph_tokens = min(graph_tokens, most_tokens_in_parcels(team.peers))
    workspace = _measure_workspace(replace(loaded, team=Team()), wanted, graph_tokens, timer)
    needs = Needs(weights, workspace + (0 if ranks is ALONE else memory.NCCL_BYTES))

    def allocate() -> Runner:
        memory.held_bytes()
        [budget] = _least(ranks, memory.cache_budget(settings, needs, *torch.cuda.mem_get_info()))
        return loaded.runner(fit_to_budget(wanted, layout, budget, settings))

    runner = None
    if ranks is ALONE:  # one of several cannot try again by itself
        with suppress(torch.OutOfMemoryError):  # another process may just have taken what was free
            runner = allocate()
    runner = runner or allocate()
    cache = runner.capacity.num_pages * layout.page_bytes
    total = needs.weights + needs.workspace + cache
    logger.info(
        "Memory budget %s: weights %s, KV cache %s, workspace %s",
        *map(gib, (total, needs.weights, cache, needs.workspace)),
    )
    timer.mark("memory plan")

    runner.capture(runner.graph_shapes(graph_tokens))
    runner.warm_up()  # takes the workspace now, in the sizes that fragment least
    torch.cuda.synchronize()
    timer.mark("graphs")
    return Started(runner, layout, total)


def _least(ranks: Ranks, *values: int) -> list[int]:
    least: list[int] = ranks.compare(*values).min(axis=0).tolist()
    return least


def _measure_workspace(
    loaded: _Loaded, wanted: Capacity, graph_tokens: int, timer: PhaseTimer
) -> int:
    """Compile, then run the largest steps on a runner whose cache is a single page."""
    before = memory.held_bytes()
    # The page tables need not be wider than a cache that fills what is free.
    most_pages = torch.cuda.mem_get_info()[0] // loaded.layout.page_bytes
    length = longest_in_pages(wanted, loaded.layout, most_pages)
    trial = loaded.runner(replace(wanted, max_model_len=max(length, 1)))
    with compiling_in_parallel():
        trial.warm_up()
    timer.mark("kernels")

    shapes = trial.graph_shapes(graph_tokens)
    # The largest graph, and the largest that may hold logits too.
    decodes = [shape for shape in shapes if not shape.chunks and shape.tokens <= LOGIT_ROWS]
    trial.capture(list({*sorted(shapes)[-1:], *decodes[-1:]}))
    resident = memory.held_bytes()
    trial.warm_up()
    step = torch.cuda.memory_reserved() - resident
    # Steps of other sizes split the allocator's blocks differently, hence half as much again.
    outside = memory.DRIVER_BYTES + trial.count_graphs(shapes) * memory.GRAPH_BYTES
    return resident - before + step * 3 // 2 + outside
