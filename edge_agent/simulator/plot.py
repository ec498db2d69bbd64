"""A simulation's days as a picture."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COUNTS = ("version", "agents_with_budget")
FORMATS = (".png", ".svg", ".pdf")


def draw(report: dict[str, Any], path: Path) -> None:
    days = report["days"]
    panels: dict[str, dict[str, tuple[str, float]]] = {
        "Updates and versions": {
            "updates counted": ("updates_counted", 1),
            "version": ("version", 1),
        },
        "On the air, kB": {"up": ("bytes_up", 1e3), "down": ("bytes_down", 1e3)},
        "Most ε spent by a record": {"": ("epsilon_spent", 1)},
    }
    measure = next((key for key in ("accuracy", "metric", "loss") if key in days[0]), None)
    title = f"Test {measure}" if measure else "Agents with budget left"
    panels[title] = {"": (measure or "agents_with_budget", 1)}

    figure = Figure(figsize=(9, 6), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        for label, (key, unit) in lines.items():
            axes.plot([day["day"] for day in days], [day[key] / unit for day in days], label=label)
        axes.set(title=title, xlabel="day", xlim=(0, days[-1]["day"]))
        axes.set_ylim(
            bottom=min(0, axes.get_ylim()[0]) if key == "metric" else 0,
            top=axes.get_ylim()[1] * 1.05,
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=key in _COUNTS))
        axes.grid(alpha=0.3)
        if len(lines) > 1:
            axes.legend()
    figure.savefig(path, dpi=120)
