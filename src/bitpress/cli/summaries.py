"""What each command prints on stdout, for people."""

import shlex
from collections.abc import Container

from ..errors import listing
from ..result import Audit, Converted, Evaluation, Forecast, Outcome, Result, Rewritten
from ..runtime.display import duration, size

MOST_FAULTS = 40
_ALWAYS_LEFT = ("embedding", "output head", "router")  # so they need no line at the end of a run


def of_result(result: Result) -> str:
    sizes = f"{size(result.source_bytes)} became {size(result.size_bytes)} ({_kind(result)})"
    if result.reused:
        lines = [f"{result.out} already holds this output; nothing to do. {sizes}."]
    else:
        lines = [f"Wrote {result.out} in {result.seconds:.1f} s: {sizes}."]
    data = result.data and (
        f" Calibrated on {result.data.tokens:,} tokens in {result.data.rows:,} rows "
        f"({result.data.rows_cut:,} cut, {result.data.rows_skipped:,} skipped)."
    )
    quantized, *left = _coverage(result, "Quantized", _ALWAYS_LEFT)
    lines += [quantized + (data or ""), *left, ""]
    if verdict := result.verdict:
        rows = [("Quality", f"{verdict.grade[0].upper()}{verdict.grade[1:]}."), ("", str(verdict))]
    else:
        rows = [("Quality", f"Not measured. To do so: bitpress eval SOURCE {shlex.quote(str(result.out))}")]
    rows += [("Serve", result.serving(str(result.out)))] if result.server else []
    rows += [("In Python", result.loading(str(result.out))), ("Report", str(result.out / "bitpress_report.html"))]
    return "\n".join(lines + [f"{name:<11}{text}" for name, text in rows])


def of_forecast(forecast: Forecast) -> str:
    needs = {
        "Time": f"{duration(forecast.seconds)} on this machine" + (", from the trial" if forecast.trial else ""),
        "Data": f"{forecast.tokens:,} tokens" if forecast.tokens else "none",
        "Memory": size(forecast.memory_bytes),
        "GPU memory": forecast.gpu_memory_bytes and size(forecast.gpu_memory_bytes),
        "Disk": size(forecast.disk_bytes),
        "Download": forecast.download_bytes and size(forecast.download_bytes),
    }
    if on := forecast.projection:
        where = f"{on['workers']} x {on['gpu']}"
        needs["Projected"] = f"{duration(on['seconds'])} and {size(on['gpu_memory_bytes'])} on {where}, not measured"
    for index, layer in (forecast.trial or {}).items():
        needs[f"Layer {index}"] = f"{layer['seconds']:.1f} s, a mean error of {layer['error']:.1%}, and it reloads"
    lines = [
        f"Would write {size(forecast.size_bytes)} ({_kind(forecast)}).",
        *_coverage(forecast, "Would quantize"),
        "",
    ]
    lines += [f"{name:<12}{value}" for name, value in needs.items() if value]
    lines += [f"It cannot run on this machine. {obstacle}" for obstacle in forecast.obstacles]
    lines.append("")
    for engine, fit in forecast.engines.items():
        sizes = f" It takes --tp {', '.join(map(str, fit.tp_sizes))}." if fit.tp_sizes else ""
        said = {True: "loads it.", None: "is not checked with this model class and scheme.", False: fit.objection}
        lines.append(f"{engine} {fit.version} {said[fit.loads]}{sizes}")
    return "\n".join(lines)


def of_evaluation(evaluation: Evaluation) -> str:
    writes = evaluation.source_perplexity is not None
    rows = [("", "KL", "Top-1", "Perplexity" if writes else "Output error", "Worst layers", "")]
    rows += [("source", "", "", f"{evaluation.source_perplexity:,.3f}", "", "")] if writes else []
    for name, one in evaluation.checkpoints.items():
        own = f"{one.perplexity:,.3f}" if writes else f"{one.output_error:.1%}"
        worst, failure = ", ".join(map(str, one.worst_layers)), "" if one.passed else one.grade
        rows.append((name, f"{one.kl:.4f}", f"{one.top1_agreement:.1%}", own, worst, failure))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
    return "\n".join([f"On {evaluation.tokens:,} tokens of {evaluation.data}:", *table])


def of_audit(audit: Audit) -> str:
    alike: dict[str, list[str]] = {}
    for fault in audit.faults:
        alike.setdefault(fault.problem, []).append(fault.name)
    lines = [f"{listing(names)}: {problem}" for problem, names in list(alike.items())[:MOST_FAULTS]]
    lines += [f"And {len(alike) - MOST_FAULTS:,} more; --json lists all."] if len(alike) > MOST_FAULTS else []
    lines += [f"Note: {note}" for note in audit.notes]
    count = {0: "No faults", 1: "1 fault"}.get(len(audit.faults), f"{len(audit.faults):,} faults")
    return "\n".join([*lines, f"{count} in {audit.linears:,} quantized linears ({audit.format or 'format unknown'})."])


def of_conversion(result: Converted | Rewritten) -> str:
    if isinstance(result, Rewritten):
        return (
            f"Wrote {result.out}: {result.rescaled:,} of the adapter's {result.tensors:,} tensors had to be rescaled."
        )
    return f"Wrote {result.out}: {result.linears:,} linears, from {result.source_format} to {result.format}."


def _kind(outcome: Outcome) -> str:
    return f"{outcome.scheme}, {outcome.grain}, by {outcome.method}, in the {outcome.format} format"


def _coverage(outcome: Outcome, verb: str, unsaid: Container[str] = ()) -> list[str]:
    return [
        f"{verb} {outcome.linears:,} linears, {outcome.quantized_share:.1%} of the weights, "
        f"at {outcome.bits_per_weight:.2f} bits each.",
        *(f"Left ({reason}): {listing(names, 4)}" for reason, names in outcome.left.items() if reason not in unsaid),
    ]
