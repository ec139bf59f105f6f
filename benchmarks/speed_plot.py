"""The README's plot of time against memory."""

from matplotlib.figure import Figure

from .measure import MIB


def draw(results, path):
    figure = Figure(figsize=(2.9 * len(results), 3.1), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (name, rows) in zip(panels, results.items(), strict=True):
        for prefix, label, style in [
            ("diffrax", "diffrax, by checkpoint count", {"c": "0.55", "marker": "o"}),
            ("diffrax default", "diffrax's default", {"c": "k", "marker": "X", "ms": 9, "ls": ""}),
            ("ours", "node_train, by budget", {"c": "C0", "marker": "o"}),
        ]:
            points = [
                (r["bytes"] / MIB, r["s"] * 1e3) for k, r in rows.items() if k.startswith(prefix)
            ]
            axes.plot(*zip(*sorted(points), strict=True), label=label, **style)
        axes.set(title=name, xlabel="memory (MiB)", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("one gradient (ms)")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)
