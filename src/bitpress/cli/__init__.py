"""The command line. Its flags are made from `Options`, and torch is imported only when a command runs."""

import atexit
import gc
import inspect
import json
import os
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from importlib import import_module
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from .. import __version__
from ..config.options import CHECK_OPTIONS, CONVERT_OPTIONS, EVAL_OPTIONS, FormatName, Options, flag
from ..distributed import workers
from ..distributed.launcher import launch
from ..errors import BitpressError, OptionError, QualityError
from ..runtime.display import say
from . import summaries


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would keep the last of a flag that is given twice, and drop the first in silence."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise typer.BadParameter(f"{option.opts[0]} is given {count} times, and takes one value.", ctx)
        return super().parse_args(ctx, args)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show variables, and so calibration text
    context_settings={"help_option_names": ["-h", "--help"]},
)


Out = Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")]
Checkpoint = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A quantized model: a hub id, a folder or a GGUF file.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print each result as one line of JSON.")]
Command = Callable[..., None]

POOR_QUALITY = 3
_EXIT_CODES = {KeyboardInterrupt: 130, QualityError: POOR_QUALITY, OptionError: 2, BitpressError: 1}


def _with_flags(names: Iterable[str], **helps: str) -> Callable[[Command], Command]:
    """Replace `**options` in a command's signature with one flag for each of these fields of `Options`."""
    flags, every = [], {option.name: option for option in fields(Options)}
    for option in map(every.__getitem__, names):
        about = option.metadata
        info = typer.Option(flag(option.name), help=helps.get(option.name, about["help"]), metavar=about["metavar"])
        info.show_default = option.name not in helps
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


@app.command(cls=_Command)
@_with_flags(option.name for option in fields(Options))
def quantize(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")],
    out: Out,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Turn a Hugging Face model into a quantized checkpoint."""
    follows = options["workers"] is None and (launched := launch()) is not None and launched.rank > 0
    with _reporting(options):
        try:
            results = _call("quantize", ctx, options, model, out)
        except QualityError as failure:
            _print([] if follows else failure.results, summaries.of_result, as_json)
            raise
        _print([] if follows else results, summaries.of_result, as_json)


@app.command(cls=_Command)
@_with_flags(option.name for option in fields(Options))
def plan(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder. config.json is enough.")],
    trial: Annotated[
        bool, typer.Option("--trial", help="Quantize the first layer of each kind, and time that.")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Say what quantize would make, what it would cost and which engines would load it."""
    with _reporting(options):
        forecasts = _print(_call("plan", ctx, options, model, trial=trial), summaries.of_forecast, as_json)
    raise typer.Exit(int(any(forecast.loads is False for forecast in forecasts)))


@app.command("eval", cls=_Command)
@_with_flags(
    EVAL_OPTIONS,
    samples="Rows to measure on. Default: 16, or all with --protocol.",
    data="What to measure on, in any form that quantize takes. Default: built-in text.",
)
def evaluate(
    ctx: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The unquantized model: a hub id or a folder.")],
    checkpoints: Annotated[list[str] | None, typer.Argument(metavar="[CHECKPOINT]...", help="Its copies.")] = None,
    protocol: Annotated[Literal["wikitext"] | None, typer.Option(help="Measure perplexity as the papers do.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure checkpoints against their source, side by side."""
    with _reporting(options):
        found = _call("evaluate", ctx, options, source, *checkpoints or (), protocol=protocol)
        _print(found, summaries.of_evaluation, as_json)
    raise typer.Exit(0 if all(verdict.passed for verdict in found.checkpoints.values()) else POOR_QUALITY)


@app.command(cls=_Command)
@_with_flags(CHECK_OPTIONS, engine="An engine that has to load it.")
def check(
    ctx: typer.Context,
    checkpoint: Checkpoint,
    source: Annotated[str | None, typer.Option(metavar="MODEL", help="The model that it was made from.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Audit a quantized checkpoint from any tool, without a GPU."""
    with _reporting(options):
        (audit,) = _print(_call("check", ctx, options, checkpoint, source=source), summaries.of_audit, as_json)
    raise typer.Exit(int(not audit.passed))


@app.command(cls=_Command)
@_with_flags(CONVERT_OPTIONS)
def convert(
    ctx: typer.Context,
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A quantized model, or with --for an adapter.")
    ],
    out: Out,
    format: Annotated[FormatName | None, typer.Option(help="The layout to write.", case_sensitive=False)] = None,
    for_: Annotated[
        str | None, typer.Option("--for", metavar="CHECKPOINT", help="The model that it is to fit.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Repack a quantized checkpoint in another format without loss, or fit a LoRA adapter to one."""
    with _reporting(options):
        found = _call("convert", ctx, options, checkpoint, out, format=format, for_=for_)
        _print(found, summaries.of_conversion, as_json)


def _call(function: str, ctx: typer.Context, options: dict[str, Any], *args: str, **own: Any) -> Any:
    # Only what was typed, so that defaults do not outrank a recipe.
    sources = {name: ctx.get_parameter_source(name) for name in options}
    given = {name: options[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    Options(**given)  # a mistake in the flags should not wait for the imports
    if options["log_level"] != "debug":
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if "max_memory" not in given:  # huge pages save a wide model an eighth of its time on a CPU, in page faults
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if options["progress"] == "json":  # nothing else may reach stderr
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        warnings.simplefilter("ignore")
    if function == "quantize":
        workers.start_early((given.get("workers") or 1) - 1)
    return _import(function)(*args, **own, **given)


def _print(found: Any, summary: Callable[[Any], str], as_json: bool) -> list[Any]:
    results = found if isinstance(found, list) else [found]
    for result in results:
        say(json.dumps(result.to_dict()) if as_json else summary(result), sys.stdout)
    return results


@contextmanager
def _reporting(options: dict[str, Any]) -> Iterator[None]:
    """Turns a foreseeable failure into a message and an exit code."""
    try:
        yield
    except (BitpressError, KeyboardInterrupt) as error:
        stopped = isinstance(error, KeyboardInterrupt)
        if options["log_level"] == "debug" and not (stopped or isinstance(error, QualityError)):
            raise
        message = "Interrupted. The same quantize command carries on from there." if stopped else str(error)
        if options["progress"] == "json":
            say(json.dumps({"event": "error", "message": message}), sys.stderr)
        else:
            say(message if stopped else f"Error: {message}", sys.stderr)
        raise typer.Exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))) from None


def _import(function: str) -> Callable[..., Any]:
    # The process is ours, so what the imports make can be kept out of every later collection too.
    gc.disable()
    imported = getattr(import_module("bitpress"), function)
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules report their objects as leaked
    gc.enable()
    return imported


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        app(prog_name="bitpress")
    except SystemExit as done:
        # Everything is on disk by now, and taking torch apart object by object would cost most of a second.
        for stream in (sys.stdout, sys.stderr):
            with suppress(BrokenPipeError):
                stream.flush()
        os._exit(int(done.code or 0))
