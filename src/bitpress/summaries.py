"""What each command prints on stdout, for people."""

from .display import duration, size
from .errors import listing
from .result import Audit, Converted, Evaluation, Forecast, Outcome, Result, Rewritten

MOST_FAULTS = 40


def of_result(result: Result) -> str:
    if result.reused:
        return f"{result.out} already holds this output; nothing to do."
    lines = [f"Wrote {result.out}: {size(result.size_bytes)} in {result.seconds:.1f} s ({_kind(result)})."]
    lines += _coverage(result, "Quantized")
    if data := result.data:
        lines.append(
            f"Calibrated on {data.tokens:,} tokens in {data.rows:,} rows "
            f"({data.rows_cut:,} cut, {data.rows_skipped:,} skipped)."
        )
    if result.verdict:
        lines.append(f"Verdict: {result.verdict}")
    elif worst := list(result.worst_linears.items())[:3]:
        lines.append(f"Largest errors: {', '.join(f'{name} {error:.1%}' for name, error in worst)}.")
    return "\n".join(lines)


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
    rows = [
        ("", "KL", "Top-1", "Perplexity", "Worst layers", ""),
        ("source", "", "", f"{evaluation.source_perplexity:,.3f}", "", ""),
    ]
    for name, one in evaluation.checkpoints.items():
        worst, failure = ", ".join(map(str, one.worst_layers)), "" if one.passed else f"FAILED: KL above {one.max_kl:g}"
        rows.append((name, f"{one.kl:.4f}", f"{one.top1_agreement:.1%}", f"{one.perplexity:,.3f}", worst, failure))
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


def _coverage(outcome: Outcome, verb: str) -> list[str]:
    return [
        f"{verb} {outcome.linears:,} linears, {outcome.quantized_share:.1%} of the weights, "
        f"at {outcome.bits_per_weight:.2f} bits each.",
        *(f"Left ({reason}): {listing(names, 4)}" for reason, names in outcome.left.items()),
    ]
