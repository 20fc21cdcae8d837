"""Steps that run out of memory (F2). `finish()` also compares every output with a plain run."""

from itertools import groupby

from tests.scheduler.simulation import Simulation
from tests.scheduler.test_scheduler import prompt
from tokenmill.scheduler.budget import StepBudget


def test_pages_of_an_undone_step_are_never_reused_nor_counted_as_cached():
    sim = Simulation()
    sim.add(prompt(0, 5), 9)
    sim.step()
    twins = [sim.add(prompt(1, 13), 3) for _ in range(2)]
    assert sim.run_out_of_memory().num_tokens == 15

    assert sim.step().num_tokens == 7
    sim.finish()
    assert [sim.outputs[each][0].num_cached for each in twins] == [0, 12]
    stats = sim.scheduler.stats()
    assert (stats.prompt_tokens_queried, stats.prompt_tokens_hit) == (31, 12)


def test_a_smaller_budget_also_bounds_the_decodes():
    sim = Simulation()
    for number in range(12):
        sim.add([number], 6)
    sim.step()
    sim.run_out_of_memory()

    assert max(len(sim.step().decodes) for _ in range(10)) == 6
    sim.finish()


def test_the_budget_grows_back_in_small_steps():
    budget, sizes = StepBudget(64), []
    budget.note_failure(64)
    for _ in range(100):
        sizes.append(budget.tokens)
        budget.note_success()

    assert [size for size, _ in groupby(sizes)] == [32, 41, 52, 64]


def test_under_a_lasting_shortage_failures_grow_ever_rarer():
    """Otherwise a prompt that takes longer than the time between two would never end."""
    budget, failures = StepBudget(8192), 0
    for _ in range(100_000):
        if budget.tokens > 1000:
            budget.note_failure(budget.tokens)
            failures += 1
        else:
            budget.note_success()

    assert failures < 20
