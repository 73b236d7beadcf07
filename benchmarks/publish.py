"""Writing results into the manual, between its `<!-- name -->` marks."""

import re

from tests.jobs import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


def table(result):
    rows = result if isinstance(result, list) else [result]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[str(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def record(name, result):
    marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda m: f"{m[1]}{table(result)}\n{m[2]}", PAGE.read_text()))
    if name == "collectives":
        chart(result)


def chart(rows):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for offset, size in ((-0.2, 2), (0.2, 4)):
        own = [row for row in rows if row["ranks"] == size]
        places = [index + offset for index in range(len(own))]
        speedups = [float(row["speed-up"]) for row in own]
        bars = axes.barh(places, speedups, 0.38, label=f"{size} ranks")
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(own)), [row["operation"] for row in own])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the fastest peer")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(PAGE.with_name("collectives.png"), dpi=90)
