"""Runs the manual's commands and Python as they stand, on tiny models in folders that have the hub models' names."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from tiny import make_tokenizer, save_model
from typer.testing import CliRunner

from bitpress import Options
from bitpress.calibration.sources import reserve
from bitpress.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", {"num_hidden_layers": 2}),
    "huggyllama/llama-65b": ("llama", {"num_hidden_layers": 1}),
    "openai-community/gpt2": ("gpt2", {"n_layer": 1, "n_positions": 1024}),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", {"num_hidden_layers": 1}),
    "zai-org/GLM-4.6": (
        "glm4_moe",
        {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 128},
    ),
}
# These need many machines or a large model, so only their options are checked. test_ranks.py runs the launchers.
TOO_LARGE = re.compile(r"/shared/|quantize .*--workers|aqlm-1x16")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folder, tokenizer, text = tmp_path_factory.mktemp("manual"), make_tokenizer(), reserve()[:6000]
    for name, (kind, sizes) in STAND_INS.items():
        tokenizer.save_pretrained(save_model(folder / name, kind, **sizes))
    for name in ("wikitext2", "wiki.test.raw"):
        (folder / name).write_text(text, encoding="utf-8")
    chats = ({"messages": [{"role": "user", "content": line}]} for line in text.splitlines() if line)
    (folder / "requests.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return folder


def examples(page):
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            yield language, code
        else:
            yield from ((language, line) for line in re.findall(r"\bbitpress (.*)", code))


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_examples_run(page, downloads, tmp_path, monkeypatch):
    for item in downloads.iterdir():
        (tmp_path / item.name).symlink_to(item)
    monkeypatch.chdir(tmp_path)
    for language, code in examples(page):
        if language == "python":
            program = compile(code, page, "exec")
            if not TOO_LARGE.search(code):
                exec(program, {})
        elif TOO_LARGE.search(code):
            name, *words = shlex.split(code)
            given = typer.main.get_command(app).commands[name].make_context(name, words).params
            Options(**{key: value for key, value in given.items() if value and key not in ("model", "out")})
        else:
            done = CliRunner().invoke(app, shlex.split(code))
            assert done.exit_code == 0, f"bitpress {code}\n{done.output}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
