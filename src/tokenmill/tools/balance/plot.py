"""Draw each rank's load before and after a plan.

Layers are drawn apart, as each waits for its own busiest rank: their sum would look even.
"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure  # not pyplot, which looks for a display
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tokenmill.balance.placement import Floats, imbalance
from tokenmill.balance.records import LoadRecord
from tokenmill.tools.balance.plan import Plan

_COLOURS = {"Before": "tab:orange", "After": "tab:blue"}


def draw(plan: Plan, record: LoadRecord) -> Figure:
    loads = dict(zip(_COLOURS, plan.before_and_after(record), strict=True))
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    figure.suptitle(f"{record.experts} experts in {plan.slots} slots on {plan.ranks} ranks")
    maps, (worst, by_layer) = figure.subplots(2, 2)
    _draw_maps(figure, list(maps), loads, plan.layers)
    _draw_worst_layer(worst, loads, plan.layers)
    _draw_imbalance(by_layer, loads, plan.layers)
    return figure


def _draw_maps(
    figure: Figure, panels: list[Axes], loads: dict[str, Floats], layers: list[int]
) -> None:
    highest = 1 + max(imbalance(load).max() for load in loads.values())
    scale = TwoSlopeNorm(1, vmin=0, vmax=max(highest, 2))
    for axes, (name, load) in zip(panels, loads.items(), strict=True):
        mean = load.mean(-1, keepdims=True)
        relative = np.divide(load, mean, out=np.ones_like(load), where=mean > 0)
        image = axes.imshow(relative, "RdBu_r", scale, aspect="auto", interpolation="nearest")
        title = f"{name}: mean imbalance {imbalance(load).mean():.3f}"
        axes.set(title=title, xlabel="Rank", ylabel="Layer")
        axes.xaxis.set_major_locator(_whole_numbers())
        axes.yaxis.set_major_locator(_whole_numbers())
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda row, _: str(layers[int(row)]) if 0 <= row < len(layers) else "")
        )
    figure.colorbar(image, ax=panels, label="Load, as a multiple of the layer's mean")


def _draw_worst_layer(axes: Axes, loads: dict[str, Floats], layers: list[int]) -> None:
    row = int(imbalance(loads["Before"]).argmax())
    for offset, (name, load) in zip((-0.2, 0.2), loads.items(), strict=True):
        ranks = np.arange(load.shape[1])
        axes.bar(ranks + offset, load[row], 0.4, color=_COLOURS[name], label=name, snap=False)
    axes.axhline(loads["Before"][row].mean(), color="black", linewidth=0.8, label="Mean")
    axes.set(title=f"Layer {layers[row]}, the most uneven before", xlabel="Rank", ylabel="Tokens")
    axes.set_xlim(-0.6, len(ranks) - 0.4)
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.margins(y=0.18)
    axes.legend(ncols=3, loc="upper center")


def _draw_imbalance(axes: Axes, loads: dict[str, Floats], layers: list[int]) -> None:
    for name, load in loads.items():
        axes.plot(layers, imbalance(load), ".-", color=_COLOURS[name], label=name, clip_on=False)
    axes.set(title="Imbalance", xlabel="Layer", ylabel="(max - mean) / mean")
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.margins(y=0.18)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(ncols=2, loc="upper center")


def _whole_numbers() -> MaxNLocator:
    return MaxNLocator(integer=True, min_n_ticks=1)
