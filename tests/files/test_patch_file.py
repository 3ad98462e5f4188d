"""The patch of `jitlab run --fix`, as `git apply` and `patch` take it."""

import re
import subprocess

import pytest

from jitlab.cli.patch_file import write_patch
from jitlab.core.report.disk import FileError
from jitlab.core.report.experiments import EditedFile
from jitlab.core.source.edits import Text

OLD = "import a\nname = 'é'\nx = 1\ny = 2\nprint(x)\n"
CHANGES = {"import a": "import ä", "x = 1": "x = 'ü'", "print(x)": "print(x, y)"}
FORMS = {
    "plain": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("2\n", "2\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "Latin-1": lambda text: f"# coding: latin-1\n{text}# \x85\n".encode("latin-1"),
    "no final newline": lambda text: text.rstrip().encode(),
    "form feeds": lambda text: text.replace("y = 2", "\f\ny = 2  # \f \u2028 \x1c").encode(),
    "all at once": lambda text: text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
}


def changed(text):
    for old, new in CHANGES.items():
        text = text.replace(old, new)
    return text


def edit_of(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    before = Text.read(str(path)).typed
    return EditedFile(str(path), before, changed(before))


@pytest.fixture(params=["git apply", "patch"])
def apply(request, tmp_path):
    """Writes the patch from a folder within a repository, and runs the command that it gives."""
    subprocess.run(["git", "init", "-q", tmp_path], check=True)

    def run(edits, folder=tmp_path / "job"):
        said = write_patch(edits, tmp_path / "the run.patch", folder, folder)
        place = re.match(r"Apply it(?: in (.*))? with", said)[1] or folder
        command = re.search(f"`({request.param} .*?)`", said)[1]
        subprocess.run(command, shell=True, cwd=place, check=True, stdin=subprocess.DEVNULL)

    return run


@pytest.mark.parametrize("form", FORMS)
def test_a_file_keeps_its_form(apply, tmp_path, form):
    path = tmp_path / "job/train.py"
    apply([edit_of(path, FORMS[form](OLD))])
    assert path.read_bytes() == FORMS[form](changed(OLD))


def test_any_name_and_a_new_file(apply, tmp_path):
    names = ["my run.py", "é.py", 'a"b\\1.py', "a\tb\nc.py", "-x.py", "\udcff.py", "job/b.py "]
    paths = [tmp_path / "job" / name for name in names]
    new = EditedFile("jitlab_overrides.py", "", "import jitlab\n")
    apply([*(edit_of(path, OLD.encode()) for path in paths), new])
    assert [path.read_text() for path in paths] == [changed(OLD)] * len(paths)
    assert (tmp_path / "job/jitlab_overrides.py").read_text() == new.after


def test_a_link_to_a_file_outside_the_folder(apply, tmp_path):
    real, link = tmp_path / "lib/model.py", tmp_path / "job/model.py"
    edit_of(real, b"")
    link.parent.mkdir()
    link.symlink_to(real)
    apply([edit_of(link, OLD.encode())])
    assert link.is_symlink() and real.read_text() == changed(OLD)


def test_a_file_that_has_changed_gets_no_patch(tmp_path):
    edit = edit_of(tmp_path / "train.py", OLD.encode())
    (tmp_path / "train.py").write_text(f"# A note.\n{OLD}")
    with pytest.raises(FileError, match="is not what the fix was tried on"):
        write_patch([edit], tmp_path / "run.patch", tmp_path, tmp_path)
    assert not (tmp_path / "run.patch").exists()


def test_a_form_feed_ends_no_line_of_a_diff():
    old, new = (Text("f.py", text, text) for text in ("a  # \f b\nc\n", "a  # \f b\nd\n"))
    assert old.diff(new).endswith("@@ -1,2 +1,2 @@\n a  # \f b\n-c\n+d\n")
