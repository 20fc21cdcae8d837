"""Random traffic on a tiny pool. The simulation holds the assertions."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.scheduler.simulation import VOCAB_SIZE, Simulation
from tokenmill.config.window import Window
from tokenmill.scheduler.geometry import longest_sequence

MAX_LENGTH = 40

windows = st.builds(Window, st.integers(1, 12), slides=st.booleans())
shapes = st.fixed_dictionaries(
    {
        "page_size": st.sampled_from([4, 2, 1, 8]),
        "windows": st.lists(st.none() | windows, min_size=1, max_size=3).map(tuple),
        "max_num_batched_tokens": st.sampled_from([7, 16, 64, 3, 1]),
    }
)


def add_request(simulation, rng, max_length, priorities):
    """Often continues or varies an earlier sequence, as chats and shared system prompts do."""
    prompt = []
    if simulation.specs and rng.random() < 0.7:
        earlier = rng.choice(simulation.specs)
        prompt = earlier.prompt + simulation.tokens(earlier.id)
        prompt = prompt[: rng.choice([len(prompt), rng.randint(1, len(prompt))])]
    prompt += rng.choices(range(2), k=rng.randint(0 if prompt else 1, 10))
    prompt = prompt[: rng.randint(max_length // 2, max_length - 1)]
    for _ in range(rng.choice([1, 1, 3])):
        simulation.add(
            prompt,
            rng.randint(1, max_length - len(prompt)),
            seed=rng.randrange(2),
            eos_ids=rng.choice([(), (), [rng.randrange(VOCAB_SIZE)]]),
            stop_token_ids=rng.choice([(), (), (), [rng.randrange(VOCAB_SIZE)]]),
            prompt_logprobs=rng.choice([None, None, None, 0]),
            priority=rng.choice(priorities),
            salt=rng.choice([b"", b"", b"", b"a", b"b"]),
        )


@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    shape=shapes,
    pool_tokens=st.integers(16, 64),
    max_num_seqs=st.sampled_from([8, 3, 1]),
    caching=st.sampled_from([True, True, True, False]),
    overlap_share=st.sampled_from([1.0, 0.5, 0.0]),
    priorities=st.sampled_from([[0], [0, 1], [-7, 0, 0, 3], range(100)]),
    rng=st.randoms(use_true_random=True),
)
def test_every_request_ends_right_and_no_page_leaks_or_is_shared_wrongly(
    shape, pool_tokens, max_num_seqs, caching, overlap_share, priorities, rng
):
    num_pages = pool_tokens // shape["page_size"] * len(shape["windows"])
    max_length = longest_sequence(num_pages, limit=MAX_LENGTH, **shape)
    simulation = Simulation(
        num_pages=num_pages, max_num_seqs=max_num_seqs, enable_prefix_caching=caching, **shape
    )

    def disturb():
        if rng.random() < 0.1:
            add_request(simulation, rng, max_length, priorities)
        if rng.random() < 0.03 and simulation.specs:
            simulation.abort(rng.choice(simulation.specs).id)
        if rng.random() < 0.005:
            simulation.scheduler.reset_prefix_cache()

    for _ in range(60):
        disturb()
        if rng.random() < 0.01:
            simulation.run_out_of_memory()
        simulation.overlap = rng.random() < overlap_share
        plan = simulation.launch()
        disturb()
        simulation.collect(keep=1 if plan and simulation.overlap else 0)
    simulation.finish()
