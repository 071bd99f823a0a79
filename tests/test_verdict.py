"""The verdict, the report and `eval`, against whole models in transformers."""

import json
import math
import shutil

import pytest
import torch
import transformers
from readers import FIRST_PAIRS, PAIRS, label
from tiny import edit_tensors, make_tokenizer, sampled, save_model, token_rows, weight_bytes
from typer.testing import CliRunner

import bitpress
from bitpress import BitpressError, QualityError
from bitpress.cli import app
from bitpress.pipeline import loop

CAUSAL = transformers.AutoModelForCausalLM
ROWS = token_rows(3, 80, seed=7)


def evaluate(*models, **options):
    return bitpress.evaluate(*models, **{"data": ROWS, "device": "cpu", "log_level": "error"} | options)


@torch.no_grad()
def scores(source, other, rows=ROWS):
    """KL, agreement and both perplexities, the plain way."""
    p, q = (CAUSAL.from_pretrained(folder)(rows).logits[:, :-1].float().log_softmax(-1) for folder in (source, other))
    perplexities = [math.exp(-x.gather(2, rows[:, 1:, None]).mean()) for x in (q, p)]
    return (
        (p.exp() * (p - q)).sum(-1).mean().item(),
        (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
        *perplexities,
    )


@pytest.fixture
def held(monkeypatch):
    """Fills with the calibration of each run."""
    found, walk = [], loop.walk
    monkeypatch.setattr(loop, "walk", lambda job, *rest: found.append(job.calibration) or walk(job, *rest))
    return found


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {"scheme": "w3a16", "only": "*layers.0.*"}),
        ("gemma2", {"final_logit_softcapping": 0.5}, {}),
        ("granite", {"logits_scaling": 0.1}, {"method": "gptq"}),
        ("qwen3_moe", {}, {}),
        ("llama", {}, {"scheme": "w8a8", "activations": "static"}),
        ("llama", {}, {"scheme": "fp8", "kv_cache": "fp8"}),
    ],
    ids=str,
)
def test_the_verdict_is_what_transformers_gets_from_the_files(kind, sizes, options, tmp_path, run, held):
    source = save_model(tmp_path / "source", kind, dtype=torch.float32, num_hidden_layers=2, **sizes)
    result = run(source, data=token_rows(12), samples=4, dtype="float32", **options)
    verdict, rows = result.verdict, torch.tensor(held[0].held.rows)
    kl, agreement, perplexity, source_perplexity = scores(source, result.out, rows)
    assert verdict.kl == pytest.approx(kl, rel=0.1 if "scheme" in options else 0.01, abs=2e-6)
    assert verdict.top1_agreement == pytest.approx(agreement, abs=0.04)
    assert (verdict.perplexity, verdict.source_perplexity) == pytest.approx((perplexity, source_perplexity), rel=2e-3)
    again = evaluate(source, result.out, data=rows, dtype="float32").checkpoints[str(result.out)]
    assert (again.kl, again.layer_errors) == pytest.approx(
        (verdict.kl, pytest.approx(verdict.layer_errors, abs=1e-4)), abs=2e-6
    )


def test_the_rows_were_not_calibrated_on(llama, moe, run, held):
    repeated = token_rows(12).repeat(3, 1)
    names = [
        run(source, data=data, samples=samples).verdict.data
        for source, data, samples in (
            (llama, repeated, 6),
            (llama, repeated, 36),
            (llama, None, 2000),
            (moe, repeated, 36),
        )
    ]
    assert [name.split()[0] for name in names] == ["rows", "built-in", "built-in", "the"]
    for calibration in held:
        starts = {tuple(row.ids[:48]) for row in calibration.rows}
        assert not any(tuple(row[:48]) in starts for row in calibration.held.rows)


@pytest.mark.parametrize("options", [{}, {"effort": "best"}, {"scheme": "w8a8"}, {"effort": "fast"}], ids=str)
def test_the_weights_are_the_same_without_it(moe, run, options):
    with_it, without = (run(moe, data=token_rows(80), samples=60, no_eval=skip, **options) for skip in (False, True))
    assert weight_bytes(with_it.out) == weight_bytes(without.out)
    assert (with_it.data, without.verdict, without.worst_linears) == (without.data, None, {})


def test_a_model_past_the_limit_is_kept_and_marked(llama, run, tmp_path):
    for _ in range(2):  # repeating the command does not make it pass
        with pytest.raises(QualityError, match="above the limit of 1e-09") as failure:
            run(llama, tmp_path / "out", max_kl=1e-9)
    assert "failed its quality check" in (tmp_path / "out" / "README.md").read_text()
    assert "Failed." in (tmp_path / "out" / "bitpress_report.html").read_text()
    assert run(llama, tmp_path / "out", max_kl=1).verdict.kl == failure.value.results[0].verdict.kl


def test_the_report(glm, run, tmp_path):
    source = shutil.copytree(glm, tmp_path / "<script>&")
    result = run(source)
    report, page = (
        json.loads((result.out / "bitpress_report.json").read_text()),
        (result.out / "bitpress_report.html").read_text(),
    )
    assert (report["version"], report["verdict"]["kl"], len(report["tensors"])) == (
        1,
        result.verdict.kl,
        result.linears,
    )
    dense, sparse = report["layers"]
    assert (dense["tokens_per_expert"], len(sparse["tokens_per_expert"])) == ([], 4)
    assert sum(sparse["tokens_per_expert"]) >= 2 * result.data.tokens
    assert all(0.01 < error < 0.2 for error in [*sparse["projections"].values(), *report["tensors"].values()])
    assert {"gathering", "solving", "judging"} <= report["seconds"].keys()
    assert "&lt;script&gt;&amp;" in page
    assert not any(text in page for text in ("<script", "http:", "https:", "src=", str(tmp_path)))


def test_without_data_each_tensors_error_is_reported(llama, run, computed):
    result, weights = run(llama, method="rtn"), CAUSAL.from_pretrained(llama).state_dict()
    errors = json.loads((result.out / "bitpress_report.json").read_text())["tensors"]
    exact = {name: ((x - weights[f"{name}.weight"]).norm() / x.norm()).item() for name, x in computed.items()}
    assert errors == pytest.approx(exact, rel=0.05)
    assert (result.verdict, max(result.worst_linears.values())) == (None, max(errors.values()))


@pytest.mark.parametrize("options", sampled(PAIRS, FIRST_PAIRS + PAIRS[9:17:2]), ids=label)
def test_every_format_is_evaluated_and_passes_its_audit(glm, llama, run, options):
    source = llama if options["format"] == "aqlm" else glm
    result = run(source, **options)
    verdict = evaluate(source, result.out).checkpoints[str(result.out)]
    assert 0 < max(verdict.layer_errors) < (0.1 if verdict.max_kl == 0.5 else 0.9)
    assert bitpress.check(result.out, source=source, log_level="error").faults == []


def test_side_by_side_and_a_damaged_copy_fails_by_name(tmp_path, run):
    source = save_model(tmp_path / "source", initializer_range=0.1)
    outs = [run(source, scheme=scheme, method="rtn").out for scheme in ("w8a16", "w4a16", "w2a16")]
    found = evaluate(source, source, *outs)
    kls = [verdict.kl for verdict in found.checkpoints.values()]
    assert 0 == kls[0] < 10 * kls[1] < kls[2] < kls[3]
    assert evaluate(source).source_perplexity == found.source_perplexity

    edit_tensors(outs[0], lambda tensors: tensors["model.layers.2.mlp.down_proj.weight_scale"].mul_(100))
    (tmp_path / "rows.jsonl").write_text("".join(f"{row}\n" for row in ROWS.tolist()))
    done = CliRunner().invoke(app, ["eval", *map(str, [source, *outs[:2]]), "--data", str(tmp_path / "rows.jsonl")])
    damaged, sound = done.stdout.splitlines()[-2:]
    assert (done.exit_code, "FAILED" in damaged, "FAILED" in sound, damaged.split()[4]) == (3, True, False, "2,")


def test_a_checkpoint_that_gives_nan_fails(llama, run):
    out = run(llama, method="rtn").out
    edit_tensors(out, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight_scale"].fill_(math.nan))
    (verdict,) = evaluate(llama, out).checkpoints.values()
    assert (verdict.passed, verdict.worst_layers[0]) == (False, 1)
    json.dumps(vars(verdict), allow_nan=False)


def test_a_checkpoint_of_another_model_is_refused(llama, moe, run):
    with pytest.raises(BitpressError, match="does not fit the source's weights"):
        evaluate(llama, run(moe, method="rtn").out)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_wikitext_protocol(llama, tmp_path, end):
    lines = [" \n", " = Title = \n", " \n", *(f" Line {number} , of some text . \n" for number in range(20))]
    (tmp_path / "wiki.test.raw").write_text("".join(lines), newline=end)
    ids = make_tokenizer()("\n\n".join(line if line.strip() else "" for line in lines), return_tensors="pt").input_ids[
        0
    ]
    windows = ids[: len(ids) // 100 * 100].view(-1, 100)
    found = evaluate(llama, data=tmp_path / "wiki.test.raw", protocol="wikitext", seq_len=100)
    assert found.tokens == 99 * len(windows)
    assert found.source_perplexity == pytest.approx(scores(llama, llama, windows)[3], rel=1e-3)
