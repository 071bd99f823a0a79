import itertools
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from tiny import TEMPLATE, make_tokenizer, save_model, token_rows

import bitpress
from bitpress import Options
from bitpress.calibration import prepare
from bitpress.calibration.sources import find_sources
from bitpress.checkpoint.location import locate
from bitpress.commands import quantize
from bitpress.pipeline.writer import OutputWriter
from bitpress.planning.costs.memory import budget_for
from bitpress.runtime.devices import using_threads
from bitpress.runtime.progress import Progress

transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of the long lists, not a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: one of many like cases, which runs only with --exhaustive")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the test processes, which would spin against each other


@pytest.fixture(scope="session", autouse=True)
def a_share_of_the_cores():
    threads = max(torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for commands that the tests start
    with using_threads(threads):
        yield


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with a tokenizer. Tests that change it take `own_llama`."""
    folder = save_model(tmp_path_factory.mktemp("models") / "llama", num_hidden_layers=2)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def own_llama(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "moe", "qwen3_moe", num_hidden_layers=2)


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    """A dense layer, then routed and shared experts that are wide enough for groups of 128."""
    folder = tmp_path_factory.mktemp("models") / "glm"
    return save_model(folder, "glm4_moe", num_hidden_layers=2, moe_intermediate_size=128, n_routed_experts=4)


@pytest.fixture
def run(tmp_path):
    """`bitpress.quantize`, quiet, on the CPU, with a few random rows and into a new folder unless told otherwise."""
    numbers = itertools.count()

    def run(source, out=None, **options):
        defaults = {"log_level": "error", "device": "cpu"}
        if options.get("method") != "rtn" or options.get("activations") == "static":
            defaults["data"] = token_rows()
        if options.get("scheme") == "w2a16":  # which only a recipe may ask for
            (recipe := tmp_path / "empty.toml").touch()
            defaults["recipe"] = recipe
        return bitpress.quantize(source, out or tmp_path / f"out{next(numbers)}", **defaults | options)

    return run


@pytest.fixture
def computed(monkeypatch):
    """Fills with the weights that the solver chose, before any format has seen them."""
    weights, put = {}, OutputWriter.put

    def record(self, linear, weight):
        weights[linear.name] = weight.dequantize().cpu()
        return put(self, linear, weight)

    monkeypatch.setattr(OutputWriter, "put", record)
    return weights


@pytest.fixture
def squeeze(monkeypatch):
    """Overrides sizes of the memory budget, as a tight cap on a large model would."""

    def squeeze(**sizes):
        monkeypatch.setattr(
            quantize, "budget_for", lambda *args, **kwargs: replace(budget_for(*args, **kwargs), **sizes)
        )

    return squeeze


@pytest.fixture
def python_with():
    """The interpreter named by an environment variable, for checks against software that we do not depend on."""
    return lambda variable: os.environ.get(variable) or pytest.skip(f"{variable} is not set")


@pytest.fixture
def draw(tmp_path):
    """Prepares calibration data for a model that is only a tokenizer, and shows the rows as text too."""

    def draw(data, template=TEMPLATE, context=4096, vocabulary=512, **options):
        tokenizer, chosen, progress = make_tokenizer(template), Options(data=data, **options), Progress("error")
        tokenizer.save_pretrained(folder := tmp_path / f"tokenizer{hash(template)}")
        source = SimpleNamespace(location=locate(folder, None))
        model = SimpleNamespace(source=source, context=context, vocabulary=vocabulary, head=True, in_towers=[])
        found = prepare(find_sources(chosen), model, chosen, progress)
        ids = [row.ids for row in found.rows]
        return SimpleNamespace(
            ids=ids, texts=[tokenizer.decode(row) for row in ids], use=found.use(), notes=progress.notes
        )

    return draw
