"""Draws docs/error-against-time.svg from the first two tables in docs/benchmarks.md. It needs matplotlib."""

from pathlib import Path
from statistics import fmean

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
# How each row of the second table begins, and its label.
PEERS = {"llm-compressor GPTQ": "llm-compressor GPTQ"}
OURS = {"`--effort fast`": "--effort fast", "default (`gptq`)": "default"}


def main() -> None:
    rows = [
        [cell.strip(" *") for cell in line.split("|")[1:]] for line in (DOCS / "benchmarks.md").read_text().splitlines()
    ]
    timed = next(row for row in rows if row[:2] == ["SmolLM2-135M", "default"])
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    for jobs, name, colour, marker in ((OURS, "bitpress", "#1565c0", "o"), (PEERS, "peer", "#757575", "s")):
        points = []
        for job, label in jobs.items():
            _, seconds, wiki, chat, *_ = next(row for row in rows if row and row[0].startswith(job))
            seconds = timed[5 if jobs is OURS else 3] if seconds == "above" else seconds
            points.append((float(seconds.replace(",", "")), fmean([float(wiki), float(chat)])))
            axes.annotate(label, points[-1], (0, 7), textcoords="offset points", ha="center", color=colour)
        axes.scatter(*zip(*points, strict=True), color=colour, marker=marker, label=name)
    axes.set(
        xscale="log", xlim=(10, 1000), ylim=(0, 0.18), xlabel="Seconds on two CPU cores", ylabel="KL from the source"
    )
    axes.set_title("SmolLM2-135M at 4 bits: lower and further left is better", loc="left", size=10)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(DOCS / "error-against-time.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
