"""What must hold for any architecture. Run as a script, it tries every causal-LM class that transformers has."""

import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny import decompress, logits, make_model, quantization_config, read_tensors, relative_error, token_rows
from torch.overrides import TorchFunctionMode

import bitpress
from bitpress.calibration import Calibration
from bitpress.checkpoint.location import locate
from bitpress.checkpoint.source import Source
from bitpress.kernels import reference
from bitpress.model.batch import Batch, Batching
from bitpress.model.forward import hidden_states, paused
from bitpress.model.inputs import statistics_of
from bitpress.model.lazy import LazyModel
from bitpress.model.offload import ActivationOffload
from bitpress.pipeline import loop

CPU = torch.device("cpu")


@torch.no_grad()
def check_streaming(folder, auto):
    """Every block, loaded alone, gives what it gives inside the model that `from_pretrained` loads."""
    lazy = LazyModel(Source(locate(folder, None)), torch.float32, trust_remote_code=False)
    names = {module: name for name, module in lazy.model.named_modules()}
    whole = auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    batches, wanted, found = [token_rows(2, 24), token_rows(1, 13)], {}, {}
    for index, block in enumerate(lazy.blocks):
        whole.get_submodule(names[block]).register_forward_hook(
            lambda module, args, output, index=index: wanted.setdefault(index, []).append(hidden_states(output).clone())
        )
    for batch in batches:
        whole(input_ids=batch, use_cache=False)

    lazy.prepare_to_run(CPU)
    with paused(lazy, map(Batch, batches), CPU, ActivationOffload()) as forwards:
        lazy.release_embeddings()
        for index, block in enumerate(lazy.blocks):
            lazy.load(index, lazy.source.read(lazy.sources(index)), CPU)
            for forward in (forward for forward in forwards if forward.call and forward.call.block == index):
                output = forward.call.run(block, last=True)
                found.setdefault(index, []).append(hidden_states(output).clone())
                forward.resume(output)
            lazy.release_block(index)
    assert wanted
    torch.testing.assert_close(found, wanted)


def check_ragged(folder, **options):
    """Rows that share a padded batch give every linear the statistics that they give it one at a time.

    Returns whether they did share one.
    """
    rows = [row[:length] for row, length in zip(token_rows(5, 30), (30, 26, 19, 18, 7), strict=True)]
    options = {"scheme": "w8a8", "method": "gptq", "dtype": "float32", "device": "cpu", "only": "*"} | options
    options |= {"data": rows, "no_eval": True, "log_level": "error"}
    cut, collect, padded = Batching.cut, loop.collect_hessians, set()

    def observed(alone):
        found = {}

        def only_observe(job, shard, batches, *given, **more):
            padded.update(len(set(one.padding.lengths)) > 1 for one in batches)
            for one in collect(job, shard, batches, *given, **more):
                hessian, total, tokens = statistics_of([one], keep=True)
                found[one.linears[0].name] = hessian.clone(), total.clone(), one.observer.amax[one.member], tokens
            if shard.index == max(job.schedule.layers):
                raise _Observed
            return []

        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as work, suppress(_Observed):
            patch.setattr(Batching, "cut", lambda self, lengths, most: cut(self, lengths, 1 if alone else most))
            patch.setattr(Calibration, "sink_tokens", lambda *_: [])
            patch.setattr(loop, "collect_hessians", only_observe)
            patch.setattr("bitpress.kernels.cpu.add_moments", reference.add_moments)  # int8 would hide small faults
            bitpress.quantize(folder, Path(work, "out"), dump=Path(work, "dump"), **options)  # for the amax
        return found

    together, alone = observed(False), observed(True)
    assert together.keys() == alone.keys() != set()
    for name, wanted in alone.items():
        assert together[name][3] == wanted[3], name
        assert all((x - y).norm() <= 2e-3 * y.norm() for x, y in zip(together[name], wanted, strict=True)), name
    return any(padded)


class _Observed(Exception):
    pass


def check_output(folder, out, tolerance=0.02):
    """Decoded by compressed-tensors and put back as the source had them, 8-bit weights are the source's."""
    source, decoded = read_tensors(folder), decompress(out)
    packed = {name.removesuffix("_packed") for name in read_tensors(out) if name.endswith(".weight_packed")}
    assert not {name.removesuffix(".weight") for name in packed} & set(quantization_config(out)["ignore"])
    for name, wanted in source.items():
        quantized = name in packed or name not in decoded
        options = [decoded.pop(name)] if name in decoded else _restacked(name, decoded)
        if quantized:
            options += [option.mT for option in options if option.dim() > 1]
            errors = [relative_error(option, wanted) for option in options if option.shape == wanted.shape]
            assert min(errors) < tolerance, name
        else:
            assert torch.equal(options[0], wanted), name
    assert not decoded


def check_smoothing(folder, work, auto, **options):
    """With the smoothed weights in place of the source's, the logits and the choices of experts are the same.

    Returns how many linears got a factor.
    """
    options = {"scheme": "w8a8", "method": "smoothquant", "dtype": "float32", "device": "cpu"} | options
    result = bitpress.quantize(
        folder, work / "w8a8", data=token_rows(), dump=work / "dump", log_level="error", **options
    )
    assert not any("changed the layer" in note for note in result.notes)
    source, dumped, written = read_tensors(folder), read_tensors(work / "dump"), read_tensors(work / "w8a8")
    smoothed = {}
    for name, old in source.items():
        quantized = f"{name}_scale" in written or name not in written
        if name in dumped or (quantized and not name.endswith("bias")):
            options = [dumped[name]] if name in dumped else _restacked(name, dumped)
            options += [option.mT for option in options if option.dim() > 1]
            # Factors are positive, so the right arrangement is the one with the source's signs.
            smoothed[name] = max((x for x in options if x.shape == old.shape), key=lambda x: (x * old > 0).sum())
        assert quantized or torch.equal(written[name], smoothed.get(name, old)), name
    shutil.copytree(folder, work / "smoothed")
    save_file(
        {name: x.contiguous() for name, x in (source | smoothed).items()}, work / "smoothed" / "model.safetensors"
    )

    (wanted, chosen), (found, chosen_now) = (_logits_and_choices(auto, path) for path in (folder, work / "smoothed"))
    assert relative_error(found, wanted) < 1e-4
    assert chosen_now == chosen
    return sum(name.endswith(".factor") for name in dumped)


def _logits_and_choices(auto, folder):
    choices = []

    class Choices(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            output = func(*args, **kwargs or {})
            if func in (torch.topk, torch.Tensor.topk):
                choices.append(output[1].sort().values.tolist())
            return output

    model = auto.from_pretrained(folder, dtype=torch.float32)
    with Choices():
        return logits(model), choices


def _restacked(name, decoded):
    """A 3-D tensor of experts from its parts, with gate and up side by side, and alternating."""
    kind = "bias" if name.endswith("bias") else "weight"
    layer = r"layers\." + re.search(r"\.(\d+)\.", name)[1] + r"\b"
    experts = "shared_experts" if "shared_experts" in name else r"(experts|feed_forward)"

    def stack(projection):
        found = [key for key in decoded if re.search(rf"{layer}.*\.{experts}\.\d+\.{projection}\.{kind}$", key)]
        return torch.stack([decoded.pop(key) for key in sorted(found, key=lambda key: int(key.split(".")[-3]))])

    if re.search("gate_up|input_linear|fc1", name):
        gate, up = stack("gate_proj"), stack("up_proj")
        return [torch.cat([gate, up], 1), torch.stack([gate, up], 2).flatten(1, 2)]
    return [stack(found[0] + "_proj" if (found := re.search("gate|up", name)) else "down_proj")]


def _try(kind, work):
    auto = transformers.AutoModelForCausalLM
    try:
        model = make_model(kind, torch.float32)
        assert logits(model).isfinite().all()
        model.save_pretrained(work / "source")
        assert logits(auto.from_pretrained(work / "source")).isfinite().all()
    except Exception as error:
        return "no tiny model", repr(error)
    try:
        options = {"scheme": "w8a16", "data": token_rows(), "log_level": "error"}
        result = bitpress.quantize(work / "source", work / "out", **options)
        check_streaming(work / "source", auto)
        check_output(work / "source", work / "out")
        smoothed = check_smoothing(work / "source", work, auto)
        padded = check_ragged(work / "source")
    except bitpress.BitpressError as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILED", repr(error)
    unseen = [name for name, tokens in result.starved.items() if not tokens and "experts" not in name]
    done = f"{result.quantized_share:.0%} quantized, {smoothed} of {result.linears} smoothed"
    done += "" if padded else ", no padding"
    return "ok", f"{done}; left: {', '.join(result.left)}; never seen: {unseen[:2]}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for kind in sys.argv[1:] or transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as work:
            verdict, detail = _try(kind, Path(work))
        print(f"{verdict}\t{kind}\t{' '.join(detail.split())[:240]}", flush=True)
