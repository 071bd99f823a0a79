"""Run with an engine's interpreter: `engine_loader.py vllm` or `sglang`. It answers one request for each line of input.

`["load", FOLDER, FILE]` builds the engine's model, has the engine's loader fill it, and saves its parameters. No kernel
is needed for that, so whatever chooses one is replaced. `["score", FOLDER, FILE]` runs vLLM on the token ids in FILE,
and saves their log-probabilities.
"""

import json
import os
import re
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from pathlib import Path
from pkgutil import walk_packages
from unittest.mock import MagicMock

import torch

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

# Loaders read these before they write them, or leave them at a default. The caller compares their values.
HAS_DEFAULT = re.compile(r"(input|\.[qkv]|\.prob)_(scale|zero_point)$")
MARLIN_RUNS = {r"(verify|check)_(moe_)?marlin_support\w+": True}


def replace_functions(package, answers):
    """In every module of the package, functions whose names match a pattern give its answer."""
    for name, module in list(sys.modules.items()):
        for function in list(vars(module)) if name.startswith(package) else ():
            for pattern, answer in answers.items():
                if re.fullmatch(pattern, function) and callable(getattr(module, function)):
                    setattr(module, function, lambda *_, answer=answer, **__: answer)


class Absent:
    """Imports as mocks the packages that loaders name but do not use, and that need a GPU's build of torch."""

    def __init__(self, *names):
        self._names = names
        import_module("transformers.image_utils")  # first, so that it does not take the mocks for real
        sys.meta_path.append(self)

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self._names else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class Vllm:
    settings = (("enforce_eager", True), ("max_model_len", 128), ("dtype", "bfloat16"), ("skip_tokenizer_init", True))
    layers = "vllm.model_executor.layers.quantization"

    def __init__(self):
        Absent("torchvision")
        import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()
        self.version = import_module("vllm").__version__.partition("+")[0]
        for module in walk_packages(import_module(self.layers).__path__, f"{self.layers}.", lambda _: None):
            with suppress(Exception):  # some are for other hardware
                import_module(module.name)

    def build(self, folder, store):
        """The engine's model without its weights, and the function that loads them."""
        from vllm import EngineArgs, distributed, triton_utils
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.quantization import get_quantization_config
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.platforms import current_platform

        type(current_platform).supported_quantization = []
        import_module("vllm.v1.attention.backends.cpu_attn").CPUAttentionBackend.supports_kv_cache_dtype = bool
        get_quantization_config("compressed-tensors")._check_scheme_supported = staticmethod(lambda *_, **__: True)
        kernels = {r"(init|choose)_\w+_kernel": MagicMock(__name__=""), r"select_\w+_backend": (MagicMock(),) * 2}
        marlin = import_module("vllm.model_executor.layers.fused_moe.oracle.int_wna16").WNA16MoEBackend.MARLIN
        replace_functions(self.layers, kernels | MARLIN_RUNS | {"select_wna16_moe_backend": (marlin, MagicMock())})
        has_triton, triton_utils.HAS_TRITON = triton_utils.HAS_TRITON, True
        config = EngineArgs(folder, **dict(self.settings)).create_engine_config()
        triton_utils.HAS_TRITON, self._current = has_triton, set_current_vllm_config(config)
        self._current.__enter__()
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()
        torch.set_default_dtype(torch.bfloat16)
        model = initialize_model(config)
        return model, lambda: get_model_loader(config.load_config).load_weights(model, config.model_config)

    def score(self, folder, ids):
        from vllm import LLM, SamplingParams
        from vllm.model_executor.layers.fused_moe.experts import cpu_moe

        for name in ("Int4", "Int8"):  # these ask for AMX, but run without it
            getattr(cpu_moe, f"CPUExperts{name}")._supports_current_device = staticmethod(lambda: True)
        small = {"language_model_only": True, "max_num_batched_tokens": 128, "max_num_seqs": 1}
        engine = LLM(folder, max_logprobs=-1, **small, **dict(self.settings))
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
        (output,) = engine.generate({"prompt_token_ids": ids}, sampling, use_tqdm=False)
        return torch.tensor([[step[token].logprob for token in sorted(step)] for step in output.prompt_logprobs[1:]])


class Sglang:
    def __init__(self):
        Absent("sgl_kernel", "torchvision", "vllm")
        torch.cuda.get_device_capability = lambda *_: (10, 0)
        import_module("sglang.srt.model_loader.loader")
        import_module("sglang.srt.models.registry")
        for name in ("gptq.gptq", "awq.awq"):  # which take their formats only where Marlin runs
            import_module(f"sglang.srt.layers.quantization.{name}")._is_cuda = True
        replace_functions("sglang.srt.layers.quantization", MARLIN_RUNS)
        rotary = import_module("sglang.srt.layers.rotary_embedding.factory")
        rotary.get_rope_cpu = lambda *args: rotary.get_rope(*args[:-1])
        self.version = version("sglang")

    def build(self, folder, store):
        from sglang.srt import distributed, runtime_context
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.layers.dp_attention import initialize_dp_attention
        from sglang.srt.layers.moe import initialize_moe_config
        from sglang.srt.model_loader.loader import DefaultModelLoader
        from sglang.srt.server_args import ServerArgs

        arguments = ServerArgs(
            model_path=folder, device="cpu", dtype="bfloat16", skip_tokenizer_init=True, disable_radix_cache=True
        )
        runtime_context.publish(arguments, role="weight_cache_daemon", ranks=runtime_context.SpawnRanks(0))
        self._platform = runtime_context.override_platform(is_blackwell=True)
        self._platform.__enter__()
        initialize_moe_config()
        config, loader = ModelConfig.from_server_args(arguments), DefaultModelLoader(LoadConfig())
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()
        initialize_dp_attention(arguments)
        torch.set_default_dtype(torch.bfloat16)
        model = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
        return model, lambda: loader.load_weights_only(
            model, loader._get_all_weights(config, model), torch.device("cpu")
        )


def load(engine, folder, store):
    """Loads twice, over two byte patterns: what differs was never written."""
    model, fill = engine.build(folder, store)
    states = []
    for pattern in (0x11, 0x22):
        for name, parameter in model.named_parameters():
            if not HAS_DEFAULT.search(name):
                parameter.data.view(-1).view(torch.uint8).fill_(pattern)
        fill()
        states.append({name: x.data.clone() for name, x in model.named_parameters(remove_duplicate=False)})
    first, second = ({name: x.reshape(-1).view(torch.uint8) for name, x in state.items()} for state in states)
    for name, module in model.named_modules():  # some kernels have up loaded before gate
        if getattr(getattr(module, "quant_method", None), "load_up_proj_weight_first", False) is True:
            for key, x in list(states[0].items()):
                if key.startswith(f"{name}.w13_") and x.dim() == 3:
                    states[0][key] = torch.cat(x.chunk(2, 1)[::-1], 1)
    joined = {
        name: getattr(module, "output_partition_sizes", None)
        for name, module in model.named_modules(remove_duplicate=False)
    }
    return {
        "class": type(model).__name__,
        "parameters": states[0],
        "unwritten": [name for name in first if not torch.equal(first[name], second[name])],
        "transposed": [name for name, x in model.named_parameters() if getattr(x, "is_transposed", False)],
        "widths": {name: list(widths) for name, widths in joined.items() if widths},
    }


def serve(name):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines log to stdout
    engine = {"vllm": Vllm, "sglang": Sglang}[name]()
    print(engine.version, file=answers)
    for request, folder, file in map(json.loads, sys.stdin):
        imported, store = Path(file).with_suffix(".modules"), Path(file).with_suffix(".store")
        imported.write_text("")
        store.unlink(missing_ok=True)
        if not (child := os.fork()):  # an engine can be set up only once in a process
            try:
                loading = request == "load"
                found = load(engine, folder, store.as_uri()) if loading else engine.score(folder, torch.load(file))
            except BaseException:
                found = traceback.format_exc()
            torch.save(found, file)
            imported.write_text(" ".join(one for one in sys.modules if one.startswith((f"{name}.", "transformers."))))
            os._exit(0)
        print(os.waitpid(child, 0)[1], file=answers)
        for module in imported.read_text().split():  # so that the next child need not import them
            with suppress(Exception):
                sys.modules.get(module) or import_module(module)


if __name__ == "__main__":
    serve(sys.argv[1])
