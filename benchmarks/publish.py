"""Writing results into the manual, between its `<!-- name -->` marks."""

import re

from matplotlib.figure import Figure

from benchmarks.ranks import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


def table(result):
    rows = result if isinstance(result, list) else [result]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    columns = [each for each in columns if each != "target"]  # those are ours, not the reader's
    lines = [columns, ["---"] * len(columns)]
    lines += [[str(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def record(name, result):
    marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda m: f"{m[1]}{table(result)}\n{m[2]}", PAGE.read_text()))
    if draw := CHARTS.get(name):
        figure = Figure(layout="constrained")
        draw(figure, result)
        figure.savefig(PAGE.with_name(f"{name}.png"), dpi=90)


def draw_end_to_end(figure, rows):
    figure.set_size_inches(8, 2.6)
    axes = figure.subplots()
    labels = [f"{row['library']}, {row['faults'] or 'no'} faults" for row in rows]
    walls, lost = ([float(row[key].split()[0]) for row in rows] for key in ("wall time", "lost"))
    kept = [wall - each for wall, each in zip(walls, lost, strict=True)]
    bars = axes.barh(labels, kept, label="steps that were kept")
    axes.bar_label(bars, [row["on kept steps"] for row in rows], label_type="center", color="white")
    axes.barh(labels, lost, left=kept, label="starting, saving, restarting, repeating")
    axes.set(xlabel="seconds of wall time")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)


def draw_collectives(figure, rows):
    figure.set_size_inches(8, 4.2)
    axes = figure.subplots()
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


CHARTS = {"collectives": draw_collectives, "end_to_end": draw_end_to_end}
