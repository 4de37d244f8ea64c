"""What the tests share: references, scenes, tables of calls and checks."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
