"""`varlen demo`: a small Llama learns the docstrings of Python's standard library."""

import ast
import itertools
import json
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM

from varlen.data.loader.fill import batching_fills
from varlen.data.prepare import prepare
from varlen.data.store import Store
from varlen.train.display import Display
from varlen.train.job import run
from varlen.train.loop import Result
from varlen.train.model import hub_bars_hidden
from varlen.train.records import METRICS, read_lines

_MAX_TOKENS = 1024
_PROMPT = "Return the "
# These are absent from some installations, or are not the library.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo"}


def run_demo(out: Path | None, steps: int) -> Result:
    out = out or _unused_folder()
    out.mkdir(parents=True, exist_ok=True)
    say = Display(visible=True).say

    say("1. Prepare: the docstrings of Python's standard library, as bytes")
    text = out / "docstrings.jsonl"
    text.write_text("".join(json.dumps({"text": found}) + "\n" for found in _docstrings()))
    store = prepare(text, out / "docstrings.store", tokenizer="bytes", text="text")
    say(f"{len(store):,} samples, {store.num_tokens:,} tokens, the longest {store.longest:,}")

    say("")
    config = out / "config.yaml"
    config.write_text(yaml.safe_dump(_config(store, out, steps), sort_keys=False))
    say(f"2. Train: varlen train {config}")
    result = run(config)
    if result.signal is None:
        say("")
        say("3. Result")
        for label, value in _summary(store, out).items():
            say(f"{label:<15}{value}")
    return result


def _unused_folder() -> Path:
    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def _docstrings() -> Iterator[str]:
    """Parsed from the source files, so that nothing is imported."""
    library = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in sorted(library.iterdir()) if path.name not in _LEFT_OUT]
    for path in (file for top in tops for file in [top, *sorted(top.rglob("*.py"))]):
        if path.suffix != ".py" or _LEFT_OUT & set(path.relative_to(library).parts):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue
        yield from _docstrings_in(tree)


def _docstrings_in(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> Iterator[str]:
    if text := ast.get_docstring(node):
        yield text.encode(errors="replace").decode()
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from _docstrings_in(child)


def _config(store: Store, out: Path, steps: int) -> dict[str, Any]:
    return {
        "model": {
            "config": {
                "model_type": "llama",
                "hidden_size": 128,
                "intermediate_size": 352,
                "num_hidden_layers": 3,
                "num_attention_heads": 4,
            }
        },
        "data": {
            "store": str(store.path),
            "max_tokens": _MAX_TOKENS,
            "max_length": _MAX_TOKENS // 4,
            "overlong": "split",
        },
        "optimizer": {"lr": 3e-3, "betas": [0.9, 0.95]},
        "train": {"steps": steps, "out": str(out), "checkpoint_every": None},
    }


def _summary(store: Store, out: Path) -> dict[str, str]:
    lines = read_lines(out / METRICS)
    last = fmean(line["loss"] for line in lines[-(len(lines) // 20 + 1) :])
    speed = median(line["tokens_per_second"] for line in lines)
    fill = fmean(line["tokens"] for line in lines) / _MAX_TOKENS
    padded = batching_fills(store, _MAX_TOKENS)["padded, random order"]
    return {
        "loss": f"{lines[0]['loss']:.2f} -> {last:.2f}, drawn in {out / 'loss.png'}",
        "speed": f"{speed:,.0f} tokens/s",
        "padding saved": f"{1 - padded:.0%} of the slots of shuffled, padded batches would be "
        f"padding; these had none, and were {fill:.1%} full",
        "it writes": _sample(store, out / "final"),
    }


def _sample(store: Store, final: Path) -> str:
    with hub_bars_hidden():
        model = AutoModelForCausalLM.from_pretrained(final)
    torch.manual_seed(0)
    prompt = torch.tensor([list(_PROMPT.encode())])
    written = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=True,
        temperature=0.5,
        min_new_tokens=64,
        max_new_tokens=64,
        pad_token_id=store.eos_token_id,
    )
    return " ".join(store.decode(written[0]).split())
