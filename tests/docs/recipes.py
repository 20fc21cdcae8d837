"""Following CONTRIBUTING.md: a Python block is a new file, and a diff changes old ones."""

import re
import shutil

from tests.docs.pages import ROOT, blocks_of

_BLOCKS = list(blocks_of("CONTRIBUTING.md"))
RECIPES = {
    heading: [block for block in _BLOCKS if block.heading == heading]
    for heading in ("Add a model", "Add a format", "Add a kernel")
}


def copy_project(folder):
    for name in ("src", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def follow(blocks, project):
    """-> the files that were written."""
    written = []
    for block in blocks:
        if block.language == "python":
            comment, _, code = block.text.partition("\n")
            written.append(project / comment.removeprefix("# "))
            assert not written[-1].exists(), f"{block}: the project has this file by now"
            written[-1].write_text(code)
        elif block.language == "diff":
            for part in re.split(r"^--- ", block.text, flags=re.MULTILINE)[1:]:
                name, _, hunks = part.partition("\n")
                written.append(project / name)
                for hunk in hunks.split("@@\n"):
                    _apply(hunk.splitlines(keepends=True), written[-1])
    return written


def _apply(lines, path):
    old, new = ("\n" + "".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    text = path.read_text()
    assert text.count(old) == 1, f"{path.name} should have this once:{old}"
    path.write_text(text.replace(old, new))
