"""Draws the process suite: each whole model's time and memory, as a fraction of stock's."""

from pathlib import Path

import matplotlib.pyplot as plt

_COLOURS = {"stock": "#8d96a3", "converted": "#30638e", "recompute": "#d1495b"}
_LABELS = {"stock": "stock", "converted": "dn.convert", "recompute": "and dn.recompute()"}
_PANELS = {"seconds": "Time of forward + backward", "process": "Memory of the process"}


def draw(results: dict, path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 0.62 * len(results) + 1.1), sharey=True)
    for panel, (key, title) in zip(panels, _PANELS.items(), strict=True):
        for slot, (variant, colour) in enumerate(_COLOURS.items()):
            shares = [model[variant][key] / model["stock"][key] for model in results.values()]
            places = [4 * index + slot for index in range(len(results))]
            bars = panel.barh(places, shares, 1, color=colour, label=_LABELS[variant])
            if variant != "stock":
                panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.set_title(f"{title} (stock = 1)", fontsize=10)
        panel.set_xticks([])
        panel.margins(x=0.1, y=0.02)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks([4 * index + 1 for index in range(len(results))], results)
    panels[0].invert_yaxis()
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="lower center", ncols=len(labels), frameon=False)
    figure.tight_layout(rect=(0, 0.06, 1, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def draw_peers(results: dict, path: Path) -> None:
    """The peers suite: time against peak memory."""
    figure, panels = plt.subplots(1, len(results), figsize=(7 * len(results), 4.4), squeeze=False)
    for panel, (name, contenders) in zip(panels[0], results.items(), strict=True):
        for label, own in contenders.items():
            place = [own[key] / contenders["stock"][key] for key in ("peak", "seconds")]
            kind = next((each for each in ("recompute", "convert") if each in label), "stock")
            panel.scatter(*place, color=_COLOURS[kind.replace("convert", "converted")], zorder=2)
            panel.annotate(label, place, xytext=(6, -3), textcoords="offset points", fontsize=8)
        panel.set(xlabel="Peak memory (stock = 1)", ylabel="Step time (stock = 1)", xlim=(0, 1.15))
        panel.set_title(name, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, dpi=100)
