import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from tokenmill.balance.placement import first_placement
from tokenmill.balance.records import LoadRecord, read_load, write_load
from tokenmill.config.settings import Settings
from tokenmill.errors import FileError
from tokenmill.tools.balance import plot
from tokenmill.tools.balance.plan import Plan

HOT = [100, 80, 20, 20, 10, 10, 10, 10]


@pytest.fixture(autouse=True)
def recordings(tokenmill):
    write_load("load.json", LoadRecord({2: np.array(HOT), 5: np.full(8, 30)}, groups=4))
    write_load("idle.json", LoadRecord({2: np.zeros(8, int), 5: np.zeros(8, int)}, groups=4))


def test_the_plan_is_tensorrt_llms_yaml_and_eplb_config_reads_it(tokenmill):
    flags = ["--ranks", 4, "--num_slots", 12, "--output", "plan.yaml"]
    code, out, err = tokenmill("balance", "load.json", *flags)

    assert (code, err) == (0, "")
    # The busiest rank of layer 2 falls from 180 to 70, and their mean is 65.
    assert "Worst imbalance   1.769 (layer 2) -> 0.077 (layer 2)" in out
    assert "Mean imbalance    0.885 -> 0.038" in out
    written = yaml.safe_load(Path("plan.yaml").read_text())
    assignments = written.pop("initial_global_assignments")
    assert written == {"num_slots": 12, "layer_updates_per_iter": 0}
    assert np.bincount(assignments[2]).tolist() == [3, 3, 1, 1, 1, 1, 1, 1]
    placement = first_placement(Settings(eplb_config="plan.yaml").balancing, [2, 5], 8, 4)
    assert {layer: slots.tolist() for layer, slots in placement.items()} == assignments


def test_several_recordings_add_up(tokenmill):
    write_load("rest.json", LoadRecord({2: 100 - np.array(HOT), 5: np.full(8, 70)}, groups=4))
    out = tokenmill("balance", "load.json", "rest.json", "--ranks", 4).out
    assert "100 tokens for each" in out and "0.000 -> 0.000" in out


def test_groups_stay_on_their_node_unless_the_nodes_cannot_share_them(tokenmill):
    flags = ["load.json", "--ranks", 6, "--num-redundant-experts", 4, "--nodes"]
    assert "hierarchical over 2" in tokenmill("balance", *flags, 2, "--output", "plan.yaml").out
    slots = yaml.safe_load(Path("plan.yaml").read_text())["initial_global_assignments"][2]
    assert not {each // 2 for each in slots[:6]} & {each // 2 for each in slots[6:]}
    _, out, err = tokenmill("balance", *flags, 3)
    assert "global" in out and "3 nodes cannot share the model's 4 groups" in err


@pytest.mark.parametrize(
    "ranks, before",
    [(1, [260]), (3, [200, 40, 20]), (10, [100, 80, 20, 20, 0, 10, 10, 10, 10, 0])],
)
def test_the_plot_has_every_ranks_load_for_any_number_of_ranks(ranks, before):
    record = read_load("load.json")
    bars = plot.draw(Plan.make(record, ranks=ranks), record).axes[2].containers
    heights = [[bar.get_height() for bar in each] for each in bars]
    assert heights[0] == before
    assert (len(heights[1]), sum(heights[1])) == (ranks, pytest.approx(260))


def test_the_plot_is_saved_in_the_format_of_its_name(tokenmill):
    assert tokenmill("balance", "load.json", "--ranks", 3, "--plot", "load.SVG").code == 0
    assert "<svg" in Path("load.SVG").read_text()


def test_a_plot_that_fails_does_not_cost_the_plan(tokenmill, monkeypatch):
    def fail(*_):
        raise FileError("cannot write load.png")

    monkeypatch.setattr(plot, "draw", fail)
    Path("plan.yaml").write_text("old")
    flags = ["--ranks", 4, "--output", "plan.yaml", "--overwrite", "--plot", "load.png"]
    code, out, _ = tokenmill("balance", "load.json", *flags)
    assert (code, "imbalance" in out) == (1, True)
    assert "num_slots: 8" in Path("plan.yaml").read_text()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("absent.json", "cannot read absent.json"),
        ("old.yaml", "old.yaml is not a recording"),
        ("idle.json", "no tokens are recorded in idle.json"),
        ("load.json --num-slots 10", "use num_slots=8 or 12"),
        ("load.json --num-slots 99999999", "num_slots must be an integer from 1 to"),
        ("load.json --num-slots 12 --num-redundant-experts 8", "keep one"),
        ("load.json --nodes 3", "3 nodes cannot share 4 ranks"),
        ("load.json --output old.yaml", "add --overwrite"),
        ("load.json --output ./load.json --overwrite", "would overwrite load.json"),
        ("load.png --plot load.png", "would overwrite load.png"),
        ("load.json --output absent/plan.yaml", "cannot write absent/plan.yaml"),
        ("load.json --output a.png --plot a.png", "both name a.png"),
        ("load.json --output plan.yaml --plot load.txt", "must end in one of .png"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(tokenmill, arguments, message):
    Path("old.yaml").write_text("num_slots: 8")
    shutil.copy("load.json", "load.png")
    files = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, err = tokenmill("balance", "--ranks", 4, *arguments.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == files
