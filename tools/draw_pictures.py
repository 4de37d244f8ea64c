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


def blocks(page: Path, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page: Path) -> None:
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


def draw(page: Path) -> None:
    torch.manual_seed(0)
    run_examples(page)
    for name in re.findall(r"\]\(images/(.*?)\)", page.read_text()):
        with contextlib.suppress(FileNotFoundError):  # The benchmarks draw their own.
            shutil.move(name, DOCS / "images" / name)


if __name__ == "__main__":
    matplotlib.use("agg")
    pages = [DOCS / f"{name}.md" for name in sys.argv[1:]] or sorted(DOCS.glob("*.md"))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for page in pages:
            draw(page)
