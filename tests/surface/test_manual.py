"""The README's example and each recipe, run from the page's own text, say what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SET_UP, *_parts = re.split(r"^##+ (.*)\n", (ROOT / "docs/recipes.md").read_text(), flags=re.M)
RECIPES = dict(zip(_parts[::2], _parts[1::2], strict=True))

MODEL = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.steps = nn.Linear(16, 16), 0
        self.register_buffer("taken", torch.zeros(()))

    def forward(self, x):
        h = self.linear(x)
        {}
        return h.tanh()

model = Net()
"""
SKIPS_A_LINE_WHEN_COMPILED = """self.taken += 1
        if not torch.compiler.is_compiling():
            h = torch.where(self.taken > 11, h / 2, h)"""
WRONG_LOWERING = """
from torch._inductor.lowering import lowerings

def twice(x):
    return lowerings[torch.ops.aten.add.Tensor](x, x)

lowerings[torch.ops.aten.tanh.default] = twice
torch._inductor.config.fx_graph_cache = False
"""
LANGUAGE_MODEL = """
import transformers

config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=8)
model = transformers.GPT2LMHeadModel(config)
dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (40, 8))]
"""
NEW_TAG_AT_EACH_START = """\
%%writefile train.py
import os, time, torch

os.environ.update(JITLAB_HISTORY="1", JITLAB_SLOW_COMPILE="0")
torch.compiler.config.cache_key_tag = str(time.time())
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 1, 4, 0.0), 3)
torch.compile(model)(torch.ones(2, 4))
"""
OWN_MODELS = {
    "It starts slowly": NEW_TAG_AT_EACH_START,
    "Why does it recompile?": MODEL.format("self.steps += 1; h = h * self.steps"),
    "Get to one graph": MODEL.format("if h.abs().max() > 10:\n            h = h * 2"),
    "Training diverges": MODEL.format(SKIPS_A_LINE_WHEN_COMPILED),
    "Under a Trainer": LANGUAGE_MODEL,
    "Report a bug": MODEL.format("h = h.sin()") + WRONG_LOWERING,
}
"""By recipe, the cell in which a reader brings a model that has the problem."""
SCRIPT = """\
import torch

def test_step():
    torch.compile(lambda x: x.sin() * 2, backend="eager")(torch.ones(4))

if __name__ == "__main__":
    test_step()
"""
CHEAP = ["Why does it recompile?", "Get to one graph", "Training diverges"]
"""With no kernels built, these are quick enough for every run."""


def follow(text, shell):
    """Run each block in turn. An excerpt must be in what the block before it said."""
    said = ""
    for language, block in BLOCK.findall(text):
        if language == "python":
            ran = shell.run(block, may_fail=False)
            said = ran.shown + ran.stdout
        elif language == "sh":
            ran = subprocess.run(["sh", "-ec", block], capture_output=True, text=True)
            said = ran.stdout + ran.stderr
            assert ran.returncode == 0, said
        else:
            for line in block.splitlines():
                found = re.search(".*".join(map(re.escape, line.split("…"))), said)
                assert found, f"{line} is not in:\n{said}"
        print(said)


@pytest.fixture
def reader(shell, tmp_path, monkeypatch):
    """Follows a recipe in a new notebook, in a folder that has a script and a test."""
    from torch._inductor.lowering import lowerings

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in "train.py", "test_train.py":
        (tmp_path / name).write_text(SCRIPT)
    tanh = torch.ops.aten.tanh.default
    monkeypatch.setitem(lowerings, tanh, lowerings[tanh])  # So the planted bug is undone.

    def read(title, text):
        follow(SET_UP, shell)
        shell.run(OWN_MODELS.get(title, ""), may_fail=False)
        follow(text, shell)

    with torch._inductor.config.patch(fx_graph_cache=True):
        yield read


@pytest.mark.parametrize("title", CHEAP)
def test_a_recipe_without_kernels(reader, title):
    reader(title, RECIPES[title].replace("%%jit model\n", "%%jit model --backend aot_eager\n"))


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_as_written(reader, title):
    assert "```text" in RECIPES[title]
    reader(title, RECIPES[title])


def test_the_first_example_is_checked_and_timed(shell):
    (_, cell), (_, answer), *_ = BLOCK.findall(PAGES[0].read_text())
    ran = shell.run(cell, may_fail=False)
    _, checked, timed, _ = answer.splitlines()
    assert checked.removesuffix(" …") in ran.shown
    # The speed-up, and so the finding's code and line, are the machine's.
    assert re.search(r"`model`.*backward,", timed)[0] in ran.shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    listed = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in listed] == []
