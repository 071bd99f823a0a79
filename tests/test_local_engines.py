"""llama.cpp and mlx-lm read our outputs. Each test is skipped unless its variables are set.

BITPRESS_LLAMA_CPP is the folder with llama.cpp's programs, BITPRESS_LLAMA_CPP_SOURCE a checkout of the same version,
and BITPRESS_CONVERTER_PYTHON an interpreter that runs its converter. BITPRESS_MLX_PYTHON is one that has mlx-lm.
"""

import json
import re
import socket
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from local_models import FAMILIES, PATTERNS, TEXT, gguf_in, load_source, save_family, save_tokenizer
from safetensors.torch import load_file, save_file
from tiny import logits, make_model, relative_error, token_rows
from tokenizers import Tokenizer

import bitpress
from bitpress.calibration.sources import reserve
from bitpress.config.scheme_table import GGUF_LABELS
from bitpress.formats.gguf.header import read_header

OUTSIDE = Path(__file__).parent / "outside"
PROMPT = reserve()[:120]
# The converter writes these for Granite 4, and llama.cpp does not read them of a model without state-space layers.
UNREAD = (".ssm.", "rope.scaling.finetuned", "granite.expert_")


def call(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def llama_cpp(python_with):
    folder = Path(python_with("BITPRESS_LLAMA_CPP"))
    return lambda program, *words: call(folder / f"llama-{program}", *words)


@pytest.fixture
def convert(python_with, tmp_path):
    python, checkout = python_with("BITPRESS_CONVERTER_PYTHON"), python_with("BITPRESS_LLAMA_CPP_SOURCE")

    def convert(source, pre="gpt-2"):
        out = tmp_path / "converted.gguf"
        call(python, OUTSIDE / "convert_gguf.py", checkout, pre, source, "--outtype", "f16", "--outfile", out)
        return out

    return convert


@pytest.fixture
def last_logits(llama_cpp, tmp_path):
    def last_logits(file):
        """The prompt's ids, and what llama.cpp predicts after them."""
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup"]
        llama_cpp("debug", "-m", file, "-p", PROMPT, "--save-logits", "--logits-output-dir", tmp_path, *exact)
        stem = tmp_path / f"llamacpp-{file.stem}"
        ids, found = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
        return torch.from_numpy(ids).long()[None], torch.from_numpy(found)

    return last_logits


def contents(file):
    reader = gguf.GGUFReader(file)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith(("GGUF.", "general."))}
    return {key: (field.types, field.contents()) for key, field in fields.items()}, {x.name: x for x in reader.tensors}


def values_of(tensor):
    return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())


def as_published(folder, family):
    """Gives a model what real ones of its family have, and transformers does not save."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if family == "glm4_moe":
        tensors |= {name.replace(".1.", ".2.", 1): x.clone() for name, x in tensors.items() if "layers.1." in name}
        tensors |= {f"model.layers.2.{name}.weight": torch.ones(256) for name in ("enorm", "hnorm", "shared_head.norm")}
        tensors["model.layers.2.eh_proj.weight"] = torch.randn(256, 512)
    config |= {
        "glm4_moe": {"num_nextn_predict_layers": 1},
        "deepseek_v3": {"scoring_func": "sigmoid"},
        "granite4": {"layer_types": ["attention"] * 2},
        "llama": {"original_max_position_embeddings": 64},
    }.get(family, {})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_the_file_is_the_converters(family, convert, run, tmp_path):
    source = as_published(save_family(tmp_path / "source", family), family)
    pre = "glm4" if family == "glm4_moe" else FAMILIES[family][1]
    keys, tensors = contents(gguf_in(run(source, scheme="q8_0", method="rtn").out))
    their_keys, theirs = contents(converted := convert(source, pre))

    for key, (types, value) in their_keys.items():
        if key.endswith("head_count_kv") and isinstance(value, list):
            assert {keys[key][1]} == set(value)
        elif not any(part in key for part in UNREAD):
            assert keys.get(key) == (types, value if isinstance(value, list | str) else pytest.approx(value)), key
    # Ours also says what llama.cpp would otherwise work out, or take for granted.
    spelled_out = (
        "key_length",
        "value_length",
        "add_bos_token",
        "add_space_prefix",
        "gemma2.rope.freq_base",
        "scaling.original_context_length",
    )
    assert all(key.endswith(spelled_out) for key in keys.keys() - their_keys.keys()), keys.keys() - their_keys.keys()
    assert tensors.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert list(tensors[name].shape) == list(tensor.shape), name
        exact = tensor.tensor_type == gguf.GGMLQuantizationType.F32
        assert relative_error(values_of(tensors[name]), values_of(tensor)) < (1e-6 if exact else 0.01), name
    assert bitpress.check(converted, log_level="error").faults == []
    assert bitpress.check(converted, source=source, log_level="error").faults == []


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3 with a tower"])
def test_llama_cpp_gives_the_logits_of_the_decoded_model(family, llama_cpp, last_logits, run, tmp_path):
    if family in FAMILIES:
        source = as_published(save_family(tmp_path / "source", family), family)
    else:
        text = {"hidden_size": 256, "query_pre_attn_scalar": 32, "layer_types": None, "num_hidden_layers": 6}
        auto, source = transformers.AutoModelForImageTextToText, tmp_path / "source"
        make_model("gemma3", auto=auto, text_config=text, mm_tokens_per_image=4).save_pretrained(source)
        save_tokenizer(source, None)
    result = run(source, scheme="q4_k_m", no_eval=True)
    assert result.engines["llama.cpp"] is None
    ids, found = last_logits(file := gguf_in(result.out))
    with torch.no_grad():
        wanted = bitpress.load(file, dtype="float32", log_level="error")(ids).logits[0, -1]
    assert relative_error(found, wanted) < 0.1  # llama.cpp rounds the activations to 8 bits
    llama_cpp("quantize", "--allow-requantize", file, decoded := tmp_path / "decoded.gguf", "F32")
    assert relative_error(last_logits(decoded)[1], wanted) < 1e-3


@pytest.mark.parametrize("family", ["llama", "granitemoe", "granite4", "deepseek_v3"])
def test_llama_cpp_reads_the_types_of_a_target(family, llama_cpp, last_logits, run, tmp_path):
    file = gguf_in(run(save_family(tmp_path / "source", family), format="gguf", target_bits=4.5, no_eval=True).out)
    ids, found = last_logits(file)
    with torch.no_grad():
        assert relative_error(found, bitpress.load(file, dtype="float32", log_level="error")(ids).logits[0, -1]) < 0.1


@pytest.mark.parametrize("pre", [*PATTERNS, "tokenizer.model", "tokenizer.json"])
def test_llama_cpp_gives_the_tokenizers_ids(pre, llama_cpp, run, tmp_path):
    source = save_family(tmp_path / "source", "mistral", num_hidden_layers=1)
    # In these two, llama.cpp does not count marks as letters, which Devanagari's vowels are.
    sample = re.sub("[\u0900-\u097f]", "", TEXT + PROMPT) if pre in ("tekken", "gpt-4o") else TEXT + PROMPT
    if pre in PATTERNS:
        (source / "tokenizer.model").unlink()
        save_tokenizer(source, pre)
        wanted = Tokenizer.from_file(str(source / "tokenizer.json")).encode(sample).ids
    else:
        wanted = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model")).encode(sample, add_bos=True)
    if pre == "tokenizer.json":
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
        (source / "tokenizer.model").unlink()
    (text := tmp_path / "text").write_bytes((sample).encode())
    file = gguf_in(run(source, scheme="q8_0", method="rtn").out)
    assert json.loads(llama_cpp("tokenize", "-m", file, "-f", text, "--ids", "--no-escape", "--log-disable")) == wanted


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"num_hidden_layers": 17, "num_key_value_heads": 1}),
        ("llama", {"num_hidden_layers": 9, "hidden_size": 96, "intermediate_size": 160, "head_dim": 64}),
        ("mixtral", {"num_local_experts": 8}),
        ("phi3", {"num_hidden_layers": 8}),
        ("deepseek_v3", {"num_hidden_layers": 8}),
    ],
)
def test_every_label_has_llama_cpps_types(family, changes, convert, llama_cpp, run, tmp_path):
    source = as_published(save_family(tmp_path / "source", family, **changes), family)
    converted, matrix = convert(source, FAMILIES[family][1]), tmp_path / "imatrix.gguf"
    (text := tmp_path / "text").write_text(reserve(), "utf-8")
    llama_cpp("imatrix", "-m", converted, "-f", text, "-c", 128, "--chunks", 2, "-t", 1, "-o", matrix)
    for label, result in zip(GGUF_LABELS, run(source, scheme=list(GGUF_LABELS), method="rtn"), strict=True):
        llama_cpp("quantize", "--imatrix", matrix, converted, theirs := tmp_path / "theirs.gguf", label, 1)
        sizes = [
            {name: entry.type for name, entry in read_header(file).tensors.items()}
            for file in (gguf_in(result.out), theirs)
        ]
        assert sizes[0] == sizes[1], label
    # Types that we do not write are read too.
    llama_cpp("quantize", "--imatrix", matrix, converted, theirs, "iq3_s", 1)
    assert bitpress.check(theirs, source=source, log_level="error").faults == []
    assert bitpress.evaluate(source, theirs, data=token_rows(), log_level="error").checkpoints[str(theirs)].passed


@pytest.mark.parametrize("family", ["gpt2", "olmoe", "granitemoe", "llama"])
def test_a_template_serves_other_architectures(family, convert, last_logits, run, tmp_path):
    sizes = {"gpt2": {"n_embd": 256, "n_layer": 2, "n_ctx": 256}, "olmoe": {"num_key_value_heads": 4}}.get(family, {})
    source = as_published(save_family(tmp_path / "source", family, **sizes), family)
    result = run(source, scheme="q8_0", gguf_template=(template := convert(source)))
    ids, found = last_logits(gguf_in(result.out))
    with torch.no_grad():
        assert relative_error(found, load_source(source)(ids).logits[0, -1]) < 0.05
    assert result.verdict.kl < 1e-3
    assert bitpress.check(result.out, source=source, gguf_template=template, log_level="error").faults == []


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_llama_server_holds_a_chat(model, python_with, run):
    """It downloads the model."""
    program = Path(python_with("BITPRESS_LLAMA_CPP"), "llama-server")
    file = gguf_in(run(model, engine="llama.cpp", data=None, samples=4, seq_len=512, no_eval=True).out)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(messages):
        for _ in range(120):  # while it loads
            with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as connection:
                body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": 200})
                connection.request("POST", "/v1/chat/completions", body)
                if (response := connection.getresponse()).status == 200:
                    return json.load(response)["choices"][0]
            time.sleep(1)
        raise TimeoutError

    tower = "Notre-Dame" if "SmolLM2" in model else "Eiffel"  # as the unquantized model answers
    turns, messages = {"What is the capital of France?": "Paris", "Name its famous iron tower.": tower}, []
    with subprocess.Popen(list(map(str, [program, "-m", file, "--port", port, "-c", 1024, "-t", 1]))) as server:
        try:
            for question, word in turns.items():
                answer = ask(messages := [*messages, {"role": "user", "content": question}])
                print(answer)
                assert word in answer["message"]["content"]
                assert answer["finish_reason"] == "stop"
                messages.append(answer["message"])
        finally:
            server.terminate()


def test_llama_cpp_reads_a_split_file(last_logits, run, tmp_path):
    source = save_family(tmp_path / "source", "mixtral")
    whole, split = (run(source, scheme="q4_0", method="rtn", **more) for more in ({}, {"max_shard_size": "400KB"}))
    assert len(list(split.out.glob("*.gguf"))) > 2
    assert torch.equal(*(last_logits(gguf_in(result.out))[1] for result in (whole, split)))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *((family, "target") for family in ("llama", "qwen3_moe", "granite4", "deepseek_v3")),
        *((family, "w4a16") for family in FAMILIES if family != "granitemoeshared"),
        *(("qwen3_moe", f"w{bits}a16") for bits in (2, 3, 5, 6, 8)),
        *((family, "mixed") for family in ("mixtral", "granite4")),
    ],
)
def test_mlx_lm_gives_the_logits_of_the_decoded_model(family, scheme, python_with, run, tmp_path):
    python, window = python_with("BITPRESS_MLX_PYTHON"), {"sliding_window": 64}  # mlx-lm's Gemma 2 has none
    source = save_family(tmp_path / "source", family, **window if family == "gemma2" else {})
    (recipe := tmp_path / "recipe.toml").write_text(
        "[[layers]]\nmatch = ['*.layers.1.*', '*embed*']\nscheme = 'w6a16'\ngroup_size = 32"
    )
    options = {"mixed": {"recipe": recipe}, "target": {"target_bits": 5}}.get(scheme, {"scheme": scheme})
    result = run(source, engine="mlx", no_eval=True, **options)
    assert result.engines == {"MLX": None}
    np.save(ids := tmp_path / "ids.npy", token_rows(2, 40, seed=1).numpy())
    call(python, OUTSIDE / "mlx_logits.py", result.out, ids, found := tmp_path / "logits.npy")
    wanted = logits(bitpress.load(result.out, dtype="float32", log_level="error"))
    assert relative_error(torch.from_numpy(np.load(found)), wanted) < 2e-3
    assert bitpress.check(result.out, source=source, log_level="error").faults == []
