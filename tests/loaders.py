"""Has an engine's own loader read an output, and says what is wrong with what it then holds."""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from families import as_published
from readers import read_parts
from tiny import logits, quantization_config, read_tensors, token_rows

import bitpress
from bitpress.formats import FORMATS

NO_KERNEL = re.compile(
    r"Failed to find a kernel|No \w+ MoE backend|MoE backend: NONE|Marlin (FP4 not available|does not support)"
    r"|No compressed-tensors compatible scheme.*num_bits=4, type='int'.*num_bits=8, type='float'"  # which needs sm_90
    r"|static_scaled_fp8_quant\(\) expected|no attribute 'silu_and_mul_quant'|Unknown quantization method: w4afp8"
    r"|cpu_gemm_wna16|convert_weight_packed|does not support apply_router_weight_on_input"
    r"|mat1 must be a 2D tensor"  # the int8 kernel for AMX, in classes that vLLM runs with transformers' code
)
LOGIT_LIMIT = 0.15  # some kernels round activations to 8 bits; one wrong matrix gives 0.3 or more


class Raised(Exception):
    """The engine refused the output."""


class Misread(Exception):
    """It took the output without an error, and has other numbers."""


def decoded(folder, **options):
    return bitpress.load(folder, device="cpu", log_level="error", **options)


def typical_error(found, wanted):
    """Of the median token: rounding can send a few to other experts."""
    found, wanted = (x - x.mean(-1, keepdim=True) for x in (found, wanted))
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median().item()


def check_transformers(folder, auto):
    """Both ways that it loads an output: as it is, and with the weights unpacked at once."""
    config = quantization_config(folder)
    dtype = "float32" if config["quant_method"] == "aqlm" else "auto"  # all that its CPU kernel takes
    ours = decoded(folder, dtype=dtype)
    wanted = logits(ours)
    ways = [{}]
    if config["quant_method"] == "compressed-tensors":
        ways += [{"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}]
    for way in ways:
        try:
            model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True, **way)
            found = logits(model)
        except Exception as error:
            if not way:
                raise Raised(f"{type(error).__name__}: {error}") from None
            continue
        if report["missing_keys"]:
            raise Misread(f"{sorted(report['missing_keys'])[0]} was never written")
        # Having run, it holds plain weights, except in the two formats that have kernels.
        rounds_inputs = any(group["input_activations"] for group in config.get("config_groups", {}).values())
        if config["quant_method"] not in ("aqlm", "bitsandbytes"):
            theirs = _restacked(model.state_dict())
            for name, weight in ours.state_dict().items():
                if name not in theirs or theirs[name].shape != weight.shape or _differ(theirs[name], weight):
                    raise Misread(f"{name} has other numbers{' when unpacked at once' * bool(way)}")
        if not (error := typical_error(found, wanted)) < (0.4 if rounds_inputs else 0.03):
            raise Misread(f"the logits are {error:.1%} off")


def save_decoded(folder, plain):
    with patch.object(FORMATS["bitsandbytes"], "stays_packed", False):
        decoded(folder).save_pretrained(plain)
    as_published(plain)


class Engine:
    """A serving engine, in a process of its own."""

    def __init__(self, process, scratch):
        self._process, self._file = process, scratch / "answer.pt"
        self.version = process.stdout.readline().strip()
        assert self.version, f"the engine did not start; see {scratch}/engine.log"

    def check_numbers(self, folder, plain):
        """`plain` is the same model with its weights decoded. The engine must hold the same numbers of both."""
        found, wanted = self._ask("load", folder), self._ask("load", plain)
        if found["class"] != wanted["class"]:
            raise Raised(f"it builds {found['class']} for this, which cannot be compared with {wanted['class']}")
        config = quantization_config(folder)
        spare = [name for name in found["unwritten"] if _SPARE.search(name) and name not in wanted["parameters"]]
        if unwritten := [name for name in found["unwritten"] if name not in {*wanted["unwritten"], *spare}]:
            raise Misread(f"{unwritten[0]} was never written")
        for name, weight in wanted["parameters"].items():
            if name not in wanted["unwritten"]:
                try:
                    theirs = _matrix(found, name, config, weight.shape)
                except (KeyError, TypeError):
                    raise Misread(f"{name} is held in another form than the checkpoint's") from None
                if theirs.shape != weight.shape or _differ(theirs, weight):
                    raise Misread(f"{name} has other numbers")
        stored, held = (_input_scales(tensors) for tensors in (read_tensors(folder), found["parameters"]))
        # vLLM measures the inputs of w4afp8's experts as it runs.
        if stored and (held or config["quant_method"] != "w4afp8") and held != stored:
            raise Misread("it has other static scales than the checkpoint")

    def check_logits(self, folder):
        """Returns whether this CPU has the kernels to tell."""
        if (found := self._scores(folder)) is None:
            return False
        if not (error := typical_error(found, logits(decoded(folder), rows=1)[0, :-1])) < LOGIT_LIMIT:
            raise Misread(f"the logits are {error:.1%} off")
        return True

    def _scores(self, folder):
        torch.save(token_rows(1, 40, seed=1)[0].tolist(), self._file)
        try:
            return self._ask("score", folder)
        except Raised as error:
            if NO_KERNEL.search(str(error)):
                return None
            raise

    def _ask(self, request, folder):
        print(json.dumps([request, str(folder), str(self._file)]), file=self._process.stdin, flush=True)
        if status := int(self._process.stdout.readline()):
            raise Raised(f"it ended with status {status}")
        if isinstance(answer := torch.load(self._file), str):
            raise Raised(answer)
        return answer


@contextmanager
def started(python, name, scratch):
    command = [python, Path(__file__).with_name("outside") / "engine_loader.py", name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (scratch / "engine.log").open("a") as log, subprocess.Popen(command, stderr=log, **pipes) as process:
        yield Engine(process, scratch)


_SPARE = re.compile(
    r"w(13|2)_(bias|weight_bias|weight_shape|input_global_scale)$|g_idx"
)  # made for every model, and never read


def _differ(found, wanted):
    """By more than 16-bit rounding."""
    return not torch.allclose(found.float(), wanted.float(), rtol=2**-6, atol=1e-5)


def _restacked(state):
    """transformers gives each of Llama 4's experts modules of its own, if it is quantized."""
    for stem in {found[1] for name in state if (found := re.fullmatch(r"(.*\.experts)\.0\.up_proj\.weight", name))}:
        count = sum(name.startswith(stem) and name.endswith("up_proj.weight") for name in state)
        gate, up, down = (
            torch.stack([state[f"{stem}.{expert}.{part}_proj.weight"].T for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        state |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 2), f"{stem}.down_proj": down}
    return state


def _input_scales(tensors):
    ends = ("input_scale", "input_global_scale", "k_scale", "v_scale")
    return {x for name, values in tensors.items() if name.endswith(ends) for x in values.float().flatten().tolist()} - {
        -1,
        1,
    }  # the defaults


def _matrix(loaded, name, config, shape):
    """What the engine's parameters for `name` stand for. Loaders keep a format's tensors, joined and stacked."""
    tensors, stem = loaded["parameters"], name.removesuffix("weight")
    parts = {key.removeprefix(stem): x for key, x in tensors.items() if key.startswith(stem)} if stem != name else {}
    if not any("scale" in part for part in parts):
        return tensors[name]
    if stem.endswith("."):
        return read_parts(_by_row(parts, loaded["widths"].get(stem[:-1], shape[:1])), shape[-1], config)
    if config["quant_method"] == "compressed-tensors":
        parts |= {part: x.mT for part, x in parts.items() if stem + part in loaded["transposed"] and x.dim() == 3}
    widths = [shape[1] // 2] * 2 if stem.endswith("w13_") else [shape[1]]
    each = ({part: x[expert] for part, x in parts.items()} for expert in range(shape[0]))
    return torch.stack([read_parts(_by_row(own, widths), shape[-1], config) for own in each])


def _by_row(parts, widths):
    """Scales for a whole tensor are kept once for each of the linears that were joined."""

    def spread(scales):
        return scales.float().expand(len(widths)).repeat_interleave(torch.tensor(widths))[:, None]

    whole = {part: spread(x) for part, x in parts.items() if re.match("weight.*scale", part) and x.dim() < 2}
    return parts | whole
