"""MLX outputs, decoded as its documentation says. test_local_engines.py runs mlx-lm."""

import json

import numpy as np
import pytest
import torch
from local_models import load_source, save_family
from tiny import logits, read_tensors, relative_error, sampled, token_rows

import bitpress
from bitpress import OptionError


def decoded(tensors, module, bits):
    """Each row of words is one stream of bits, lowest first."""
    stream = np.unpackbits(tensors[f"{module}.weight"].numpy().view(np.uint8), axis=-1, bitorder="little")
    codes = torch.from_numpy(stream.reshape(*stream.shape[:-1], -1, bits) @ 2 ** np.arange(bits))
    scales, biases = (tensors[f"{module}.{part}"].float()[..., None] for part in ("scales", "biases"))
    return (codes.unflatten(-1, (scales.shape[-2], -1)) * scales + biases).flatten(-2)


@pytest.mark.parametrize("bits", sampled([2, 3, 4, 5, 6, 8], [3, 4]))
def test_experts_are_stacked_and_hold_the_solvers_numbers(bits, run, computed, tmp_path):
    source = save_family(tmp_path / "source", "mixtral", num_hidden_layers=1, hidden_size=128)
    result = run(source, engine="mlx", scheme=f"w{bits}a16", no_eval=True)
    tensors, layer = read_tensors(result.out), "model.layers.0"
    settings = json.loads((result.out / "config.json").read_text())["quantization"]
    assert settings == {"group_size": 64, "bits": bits, "mode": "affine"}
    assert torch.equal(decoded(tensors, f"{layer}.self_attn.q_proj", bits), computed[f"{layer}.self_attn.q_proj"])
    experts = torch.stack([computed[f"{layer}.block_sparse_moe.experts.{n}.w2"] for n in range(4)])
    assert torch.equal(decoded(tensors, f"{layer}.block_sparse_moe.switch_mlp.down_proj", bits), experts)
    for end in ("model.embed_tokens", "lm_head"):
        assert relative_error(decoded(tensors, end, bits), read_tensors(source)[f"{end}.weight"]) < 2 * 2**-bits
    steps = tensors["lm_head.biases"].float() / tensors["lm_head.scales"].float()
    assert (steps - steps.round()).abs().mean() > 0.1  # the offsets are no zero points


@pytest.mark.parametrize("family", sampled(["granite4", "granitemoe", "mixtral"], ["granite4", "mixtral"]))
def test_the_other_commands_read_it(family, run, tmp_path):
    source = save_family(tmp_path / "source", family)
    result, quiet = run(source, format="mlx", scheme="w8a16"), {"log_level": "error"}
    assert result.verdict.kl < 0.01
    assert relative_error(logits(bitpress.load(result.out, **quiet)), logits(load_source(source))) < 0.1
    assert bitpress.check(result.out, source=source, engine="mlx", **quiet).faults == []
    (verdict,) = bitpress.evaluate(source, result.out, data=token_rows(), **quiet).checkpoints.values()
    assert 0 < verdict.kl < 0.01


def test_what_mlx_cannot_hold_is_refused(llama, run, tmp_path):
    with pytest.raises(OptionError, match="32, 64 or 128"):
        run(llama, format="mlx", group_size=16)
    with pytest.raises(OptionError, match="zero points in place of offsets"):
        bitpress.convert(run(llama, method="rtn").out, tmp_path / "new", format="mlx", log_level="error")
    with pytest.raises(bitpress.BitpressError, match="free offsets"):
        bitpress.convert(run(llama, method="rtn", format="mlx").out, tmp_path / "new", format="awq", log_level="error")
