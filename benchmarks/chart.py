"""Draws the layer benchmarks: each contender's time as a multiple of a plain copy."""

from pathlib import Path

import matplotlib.pyplot as plt

from .contenders import LAYOUTS, NAMES

_COLOURS = dict(
    zip(NAMES[1:], ["#d1495b", "#30638e", "#00798c", "#8d96a3", "#4f5561"], strict=True)
)


def draw(results: dict, path: Path) -> None:
    figure, panels = plt.subplots(1, len(results), figsize=(2.3 * len(results), 3.3), squeeze=False)
    bars = {}
    for panel, (title, by_layout) in zip(panels[0], results.items(), strict=True):
        for group, layout in enumerate(LAYOUTS):
            times = by_layout[layout]
            for slot, name in enumerate(name for name in _COLOURS if name in times):
                multiple = times[name] / times["copy"]
                bars[name] = panel.barh(6 * group + slot, multiple, color=_COLOURS[name])
                panel.bar_label(bars[name], fmt="%.1f", padding=2, fontsize=9)
        panel.set_title(title.replace(", ", "\n"), fontsize=10)
        panel.set_yticks([2, 8], LAYOUTS, rotation=90, va="center")
        panel.set_xticks([])
        panel.margins(x=0.25)
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Time as a multiple of copying the tensors (shorter is better)")
    figure.legend(bars.values(), bars, loc="lower center", ncols=len(bars), frameon=False)
    figure.tight_layout(rect=(0, 0.08, 1, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
