"""Run the notebooks, and store their outputs in them."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def run(path: Path) -> nbformat.NotebookNode:
    """In an empty folder, so that it can rely on nothing but the installed package."""
    with TemporaryDirectory() as folder:
        notebook, place = nbformat.read(path, as_version=4), {"metadata": {"path": folder}}
        return NotebookClient(notebook, timeout=200, record_timing=False, resources=place).execute()


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(run(path), path)
        print(f"{path.name}: {path.stat().st_size // 1024} kB")
