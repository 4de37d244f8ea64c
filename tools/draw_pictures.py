"""Run the examples of the guides, and keep the pictures that they save in docs/images."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import matplotlib
import torch

DOCS = Path(__file__).resolve().parent.parent / "docs"


def draw(page: Path) -> None:
    text, names = page.read_text(), {"__name__": "__main__"}
    torch.manual_seed(0)
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), names)
    for name in re.findall(r"\]\(images/(.*?)\)", text):
        with contextlib.suppress(FileNotFoundError):  # The benchmarks draw their own.
            shutil.move(name, DOCS / "images" / name)


if __name__ == "__main__":
    matplotlib.use("agg")
    pages = [DOCS / f"{name}.md" for name in sys.argv[1:]] or sorted(DOCS.glob("*.md"))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for page in pages:
            draw(page)
