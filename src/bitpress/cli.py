"""The command line. Its flags are made from `Options`, and torch is imported only when a command runs."""

import atexit
import gc
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import Field, fields
from importlib import import_module
from typing import Annotated, Any

import typer

from . import __version__
from .errors import BitpressError, OptionError, listing
from .options import FormatName, Options, flag
from .result import Result

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show variables, and so calibration text
    context_settings={"help_option_names": ["-h", "--help"]},
)


Out = Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print each result as one line of JSON.")]
Command = Callable[..., None]

_CONVERT_OPTIONS = ("max_shard_size", "revision", "overwrite", "log_level")


def _with_flags(options: Iterable[Field[Any]]) -> Callable[[Command], Command]:
    """Replace `**options` in a command's signature with one flag for each of these fields of `Options`."""
    flags = []
    for option in options:
        about = option.metadata
        info = typer.Option(flag(option.name), help=about["help"], metavar=about["metavar"])
        info.rich_help_panel, info.case_sensitive = about["panel"], False
        kind = about["flag_type"] or option.type
        annotation = Annotated[kind, info]  # type: ignore[valid-type]
        default = None if kind == list[str] else option.default
        flags.append(
            inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def _show_version(asked: bool) -> None:
    if asked:
        print(f"bitpress {__version__}")
        raise typer.Exit


@app.callback()
def bitpress(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Quantize large language models, one layer at a time."""


@app.command()
@_with_flags(fields(Options))
def quantize(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")],
    out: Out,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Turn a Hugging Face model into a quantized checkpoint."""
    found = _call("quantize", context, model, out, options)
    for result in found if isinstance(found, list) else [found]:
        print(json.dumps(result.to_dict()) if as_json else _summary(result))


@app.command()
@_with_flags([option for option in fields(Options) if option.name in _CONVERT_OPTIONS])
def convert(
    context: typer.Context,
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A quantized model: a hub id or a folder.")],
    out: Out,
    format: Annotated[FormatName, typer.Option(help="The layout to write.", case_sensitive=False)],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Repack a quantized checkpoint in another format, without loss."""
    result = _call("convert", context, checkpoint, out, options | {"format": format})
    summary = f"Wrote {result.out}: {result.linears:,} linears, from {result.source_format} to {result.format}."
    print(json.dumps(result.to_dict()) if as_json else summary)


def _call(function: str, context: typer.Context, model: str, out: str, options: dict[str, Any]) -> Any:
    # Only what was typed, so that defaults do not outrank a recipe.
    sources = {name: context.get_parameter_source(name) for name in options}
    given = {name: options[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    try:
        Options(**given)  # a mistake in the flags should not wait for the imports
        return _import(function, options["log_level"])(model, out, **given)
    except BitpressError as error:
        if options["log_level"] == "debug":
            raise
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, OptionError) else 1) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(130) from None


def _import(function: str, log_level: str) -> Callable[..., Any]:
    if log_level != "debug":
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if log_level in ("warning", "error"):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The imports make a million objects that never die. Searching them for garbage costs a second.
    gc.disable()
    imported = getattr(import_module(__package__), function)
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules report their objects as leaked
    gc.enable()
    return imported


def _summary(result: Result) -> str:
    if result.reused:
        return f"{result.out} already holds this output; nothing to do."
    lines = [
        f"Wrote {result.out}: {result.size_bytes / 1e6:,.1f} MB in {result.seconds:.1f} s "
        f"({result.scheme}, {result.grain}, {result.method}, {result.format}).",
        f"Quantized {result.linears:,} linears, {result.quantized_share:.1%} of the weights, "
        f"at {result.bits_per_weight:.2f} bits each.",
        *(f"Left ({reason}): {listing(names, 4)}" for reason, names in result.left.items()),
    ]
    if data := result.data:
        lines.append(
            f"Calibrated on {data.tokens:,} tokens in {data.rows:,} rows "
            f"({data.rows_cut:,} cut, {data.rows_skipped:,} skipped)."
        )
    return "\n".join(lines)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        app(prog_name="bitpress")
    except SystemExit as done:
        # Everything is on disk by now, and taking torch apart object by object would cost most of a second.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(done.code or 0))
