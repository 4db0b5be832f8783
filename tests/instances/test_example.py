import runpy
from pathlib import Path


def test_the_tagger_learns_from_context():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tagger.py"))
    assert example["main"]() > 0.99
