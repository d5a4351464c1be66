"""Unmodified scripts of training frameworks reach Gloo's loss under GRADSYNC_REPLACE_GLOO.

Frameworks probe outside addresses, so even importing one happens in a namespace that has only loopback.
The compression recipes are taken from docs/frameworks.md, and put where that page says.
"""

import importlib
import os
import re
import runpy
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from gradsync.torch._gloo import replace_gloo
from ranks import in_own_network, run_ranks
from test_installed import BIN, ROOT, run, torchrun
from torch_ranks import WITHOUT_GLOO

SCRIPTS = Path(__file__).parent / "frameworks"
LIMIT_SECONDS = 1500

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TORCHFT_USE_OTEL": "false",
}

# For each script: its heading in the manual, and the start of the line that the recipe goes before.
RECIPES = {
    "trainer": ("Hugging Face's Trainer", "trainer.train()"),
    "accelerate": ("accelerate", "for inputs"),
    "lightning": ("Lightning", "trainer.fit("),
    "deepspeed": ("DeepSpeed", "engine, *_"),
    "ray": ("Ray Train", "optimizer ="),
}


def with_recipe(framework, script):
    heading, place = RECIPES[framework]
    section = (ROOT / "docs/frameworks.md").read_text().split(f"### {heading}\n")[1]
    recipe = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    (line,) = re.finditer(f"^( *){re.escape(place)}", script, re.MULTILINE)
    return script[: line.start()] + textwrap.indent(recipe, line[1]) + script[line.start() :]


def check(framework, launch, folder):
    """`launch(script, replaced)` runs a script in the current folder, and returns its output."""
    script = (SCRIPTS / f"with_{framework}.py").read_text()
    assert "gradsync" not in script.lower()
    shutil.copy(SCRIPTS / "common.py", folder)
    os.chdir(folder)

    def loss(text, replaced):
        Path("script.py").write_text(text)
        output = launch("script.py", replaced)
        losses = re.findall(r"^final loss (\S+)$", output, re.MULTILINE)
        assert len(losses) == 2 and losses[0] == losses[1], output
        assert (output.count('of a "gloo" group runs on gradsync') >= 2) == replaced, output
        return float(losses[0])

    expected = loss(script, False)
    os.environ.update(WITHOUT_GLOO, GRADSYNC_REPLACE_GLOO="1")
    ours = loss(script, True)
    assert ours == pytest.approx(expected, rel=1e-6)
    if framework in RECIPES:
        compressed = loss(with_recipe(framework, script), True)
        assert compressed != ours and compressed == pytest.approx(expected, rel=0.01)


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    caches = {
        "HF_HOME": tmp_path / "cache",
        "TRITON_CACHE_DIR": tmp_path / "cache",
        "TORCH_EXTENSIONS_DIR": Path(sys.prefix)
        / "extensions",  # DeepSpeed compiles one, which takes a minute.
    }
    others = {"GRADSYNC_LOG": "info", "CUDA_VISIBLE_DEVICES": "", "PATH": f"{BIN}:{os.environ['PATH']}"}
    for name, value in (NO_TELEMETRY | caches | others).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("GRADSYNC_REPLACE_GLOO", raising=False)


@pytest.mark.parametrize(
    ("framework", "modules"),
    [
        ("trainer", ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]),
        ("accelerate", ["accelerate"]),
        ("lightning", ["lightning"]),
    ],
)
def test_forked_ranks_reach_gloos_loss(framework, modules, tmp_path):
    """Forking saves every rank the seconds that it takes to import the framework."""

    def launch(script, replaced):
        def body(rank):
            # These stand for torchrun's variables, and the call for the entry point, which has already run.
            os.environ.update(
                LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", GROUP_RANK="0", TORCHELASTIC_RUN_ID="1"
            )
            sys.stdout = sys.stderr = output
            os.dup2(output.fileno(), 2)
            sys.path.insert(0, str(tmp_path))
            if replaced:
                replace_gloo()
            runpy.run_path(script, run_name="__main__")

        Path("output.txt").write_text("")
        with Path("output.txt").open("a") as output:
            run_ranks(2, body)
        return Path("output.txt").read_text()

    def isolated():
        for module in modules:
            importlib.import_module(module)
        check(framework, launch, tmp_path)

    in_own_network(isolated)


@pytest.mark.all_frameworks
@pytest.mark.timeout(LIMIT_SECONDS)
@pytest.mark.parametrize(
    "command",
    ["trainer", "accelerate", "lightning", "deepspeed 1", "deepspeed 2", "deepspeed 3", "ray", "torchft"],
)
def test_launched_ranks_reach_gloos_loss(command, tmp_path):
    framework, *arguments = command.split()

    def launch(script, _replaced):
        if framework in ("lightning", "ray", "torchft"):  # These start their own ranks.
            return run(sys.executable, script, folder=tmp_path, seconds=LIMIT_SECONDS / 2)
        return torchrun(script, *arguments, folder=tmp_path, seconds=LIMIT_SECONDS / 2)

    in_own_network(lambda: check(framework, launch, tmp_path), LIMIT_SECONDS)
