"""From settings to a warm runner: load, compile, measure, size the cache, capture."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, replace

import torch

from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.kernels.launch import compiling_in_parallel
from tokenmill.layers.exchange import most_tokens_in_parcels
from tokenmill.media.recipes.base import Recipe
from tokenmill.models.base import CausalLM
from tokenmill.models.loading import ModelFactory
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.runner import memory
from tokenmill.runner.capacity import Capacity
from tokenmill.runner.device import sparing_openmp
from tokenmill.runner.drafting.plan import Drafting, DraftPlan
from tokenmill.runner.drafting.runner import DraftingRunner
from tokenmill.runner.encoder import EncoderPlan
from tokenmill.runner.kv_cache import CacheLayout
from tokenmill.runner.memory import GIB, Needs, gib
from tokenmill.runner.runner import LOGIT_ROWS, Runner
from tokenmill.runner.team import Team, load_with_team
from tokenmill.runner.timing import PhaseTimer
from tokenmill.scheduler.geometry import longest_sequence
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
    recipe: Recipe | None,
    settings: Settings,
    device: torch.device,
    dtype: torch.dtype,
    vocab_size: int,
    timer: PhaseTimer,
    ranks: Ranks = ALONE,
    announce: Callable[[Step], None] | None = None,
    drafts: DraftPlan | None = None,
) -> Started:
    """All ranks end up with the same capacity and the same graphs."""
    wanted = _wanted_capacity(settings, factory.longest_context, device)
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

    if device.type != "cuda":
        weights = factory.least_weight_bytes(dtype) * ranks.on_this_machine // ranks.count
        memory.check_fits_in_ram(weights)
        memory.keep_freed_ram()
        with sparing_openmp():  # steps will run in another thread
            loaded = load()
            timer.mark("weights")
            [budget] = _least(ranks, memory.cpu_cache_budget(settings, ranks.on_this_machine))
            wanted = _with_modest_tables(wanted, loaded.layout, settings)
            capacity = _fit(wanted, loaded.layout, budget, settings)
            return Started(loaded.runner(capacity), loaded.layout, None)

    before = memory.held_bytes()
    loaded = load()
    team, layout = loaded.team, loaded.layout
    weights = memory.held_bytes() - before
    timer.mark("weights")
    wanted = _with_modest_tables(wanted, layout, settings)
    is_eager = settings.enforce_eager or not (ranks.fits_in_graphs and loaded.model.fits_in_graphs)
    graph_tokens = 0 if is_eager else settings.max_cudagraph_capture_size
    if team.peers is not ALONE:
        graph_tokens = min(graph_tokens, most_tokens_in_parcels(team.peers))
    workspace = _measure_workspace(replace(loaded, team=Team()), wanted, graph_tokens, timer)
    needs = Needs(weights, workspace + (0 if ranks is ALONE else memory.NCCL_BYTES))

    def allocate() -> Runner:
        memory.held_bytes()
        [budget] = _least(ranks, memory.cache_budget(settings, needs, *torch.cuda.mem_get_info()))
        return loaded.runner(_fit(wanted, layout, budget, settings))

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


def _wanted_capacity(settings: Settings, longest_context: int, device: torch.device) -> Capacity:
    if settings.max_model_len and settings.max_model_len > longest_context:
        raise SettingsError(
            f"max_model_len is {settings.max_model_len}, but the model's context is "
            f"{longest_context} tokens; if its RoPE can go further, raise max_position_embeddings "
            "with hf_overrides"
        )
    if device.type != "cuda":
        sequences, tokens = 256, 512
    elif torch.cuda.get_device_properties(device).total_memory > 60 * GIB:
        sequences, tokens = 2048, 8192
    else:
        sequences, tokens = 256, 2048
    sequences = settings.max_num_seqs or sequences
    return Capacity(
        max_num_seqs=sequences,
        max_num_batched_tokens=settings.max_num_batched_tokens or max(tokens, sequences),
        max_model_len=settings.max_model_len or longest_context,
        num_pages=1,
    )


def _with_modest_tables(wanted: Capacity, layout: CacheLayout, settings: Settings) -> Capacity:
    """Every row has room for a whole context, and Llama 4 Scout's is ten million tokens."""
    length = layout.longest_in_tables(memory.TABLE_BYTES, wanted.max_num_seqs)
    if settings.max_model_len or length >= wanted.max_model_len:
        return wanted
    logger.warning(
        "The context is %d tokens, not the model's %d, to keep the page tables within %s; "
        "set max_model_len for more, or lower max_num_seqs",
        length,
        wanted.max_model_len,
        gib(memory.TABLE_BYTES),
    )
    return replace(wanted, max_model_len=length)


def _measure_workspace(
    loaded: _Loaded, wanted: Capacity, graph_tokens: int, timer: PhaseTimer
) -> int:
    """Compile, then run the largest steps on a runner whose cache is a single page."""
    before = memory.held_bytes()
    # The page tables need not be wider than a cache that fills what is free.
    most_pages = torch.cuda.mem_get_info()[0] // loaded.layout.page_bytes
    length = _longest_sequence(wanted, loaded.layout, most_pages)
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


def _longest_sequence(wanted: Capacity, layout: CacheLayout, pages: int) -> int:
    sizes = wanted.max_num_batched_tokens, wanted.max_model_len, wanted.lookahead
    return longest_sequence(pages, layout.page_size, layout.windows, *sizes)


def _fit(wanted: Capacity, layout: CacheLayout, budget: int, settings: Settings) -> Capacity:
    """Turn bytes into pages, and shorten the context if they cannot hold one sequence of it."""
    pages = max(min(budget, settings.kv_cache_max_bytes or budget), 0) // layout.page_bytes
    if settings.kv_cache_memory_bytes is None:  # no use in more than all sequences can fill
        each = layout.pages_for(wanted.max_model_len + wanted.lookahead)
        pages = min(pages, wanted.max_num_seqs * each)
    remedy = "raise gpu_memory_utilization or kv_cache_memory_bytes, or use FP8"
    if (cap := settings.kv_cache_max_tokens) is not None and layout.pages_for(cap) <= pages:
        pages, remedy = layout.pages_for(cap), "raise kv_cache_max_tokens"
        if wanted.lookahead:
            remedy += f", which must leave {wanted.lookahead} tokens for drafts"
    length = _longest_sequence(wanted, layout, pages)
    if length < min(2, wanted.max_model_len):
        raise SettingsError(f"no memory is left for the KV cache: {remedy}")
    size = gib(pages * layout.page_bytes)
    if length < wanted.max_model_len:
        if settings.max_model_len:
            raise SettingsError(
                f"max_model_len is {settings.max_model_len}, but the KV cache of {size} holds a "
                f"sequence of {length} tokens at most: set max_model_len={length}, {remedy}"
            )
        logger.warning(
            "The context is %d tokens, not the model's %d, as the KV cache of %s holds no more",
            length,
            wanted.max_model_len,
            size,
        )
    return replace(wanted, max_model_len=length, num_pages=pages)
