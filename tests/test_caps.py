"""A memory cap holds, seen from outside, or the job is refused at the start."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import jsonl, make_tokenizer, save_model, token_rows

from bitpress import Options
from bitpress.calibration.tokens import Encoder
from bitpress.checkpoint.location import locate
from bitpress.runtime.progress import Progress

MEASURE = Path(__file__).parents[1] / "benchmarks" / "measure.py"


def under_the_least_cap(*words):
    """The cap that the command asks for, and its peak under that, in MB."""
    command = [sys.executable, "-m", "bitpress", *map(str, words), "--max-memory"]
    refusal = subprocess.run([*command, "100MB"], capture_output=True, text=True).stderr
    (cap,) = re.findall(r"needs --max-memory (\d+)MB", refusal)
    done = subprocess.run([sys.executable, MEASURE, *command, f"{cap}MB"], capture_output=True, check=True)
    return int(cap), json.loads(done.stdout)[1]


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="peaks are measured on Linux")
def test_the_cap_holds_for_a_target(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32768, "num_hidden_layers": 1}
    source, data = save_model(tmp_path / "source", max_position_embeddings=512, **sizes), tmp_path / "rows.jsonl"
    jsonl(data, [{"input_ids": row} for row in token_rows(8, 512).tolist()])
    cap, peak = under_the_least_cap("quantize", source, tmp_path / "out", "--data", data, "--target-bits", 4)
    assert peak < cap


@pytest.mark.skipif(sys.platform != "linux", reason="peaks are measured on Linux")
@pytest.mark.parametrize(
    ("kind", "length"), [("llama", 16000), pytest.param("gpt_oss", 3000, marks=pytest.mark.exhaustive)]
)
def test_the_cap_holds_for_a_long_row(kind, length, tmp_path):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=1, max_position_embeddings=131072)
    (data := tmp_path / "row.jsonl").write_text(json.dumps({"input_ids": token_rows(1, length)[0].tolist()}))
    cap, peak = under_the_least_cap("quantize", source, tmp_path / "out", "--data", data, "--no-eval")
    assert peak < cap
    if kind == "llama":
        cap, peak = under_the_least_cap("eval", source, tmp_path / "out", "--data", data)
        assert peak < cap


def test_a_huge_text_is_not_tokenized_whole(tmp_path, monkeypatch):
    make_tokenizer().save_pretrained(tmp_path)
    encoder, sizes = Encoder(locate(tmp_path, None), 512, None, Options(seq_len=30000), Progress()), []
    tokenize = encoder._tokenize
    monkeypatch.setattr(
        encoder, "_tokenize", lambda texts, special: sizes.append(len(texts[0])) or tokenize(texts, special)
    )
    row = encoder.encode("word and " * 10**6)
    assert (row.ids, row.cut) == (tokenize(["word and " * 4000], True)[0][:30000], True)
    assert max(sizes) <= 8 * 30000
