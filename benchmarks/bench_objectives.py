"""DPO, embeddings, contrastive training, tags and choices, against each field's library."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers

import varlen
from benchmarks import objective_peers as peers
from benchmarks.memory import peak_bytes
from benchmarks.products import best_rate, torch_has_kernel
from benchmarks.shared_workloads import DATA, present
from benchmarks.tables import report
from benchmarks.timing import best_device
from benchmarks.workloads import SMOLLM2
from examples import make_files
from varlen.config import get_dtype
from varlen.scoring.batching import Batching
from varlen.scoring.predicting import Predictor
from varlen.scoring.scored_model import ScoredModel, scoring_context
from varlen.scoring.writing import Tables
from varlen.train.learner import Learner
from varlen.train.reference import LoaderWithReference
from varlen.train.sections import OptimizerSection, TrainSection
from varlen.train.steps import steps_of
from varlen.train.weights import transformer_blocks
from varlen.train.world import World

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
DEVICE = best_device()
ON_GPU = DEVICE.type == "cuda"
HAS_BF16 = torch_has_kernel(torch.bfloat16, DEVICE)
DTYPES = ("bf16",) if ON_GPU else ("fp32", "bf16") if HAS_BF16 else ("fp32",)
LEFT_OUT = "" if HAS_BF16 else "; no bf16, for which torch has no fast product on this CPU"
# Each of ONNX Runtime's models, and the dtype of ours that it is compared with.
ONNX_MODELS = {"fp32": ("model", "fp32"), "int8": ("model_quantized", DTYPES[-1])}
# On the sum of a few dozen terms. bf16 keeps 8 bits of each.
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
SCALE = 8 if ON_GPU else 1  # of the work, and of the batches
TITLES = {
    "dpo": "DPO on Pairs, SmolLM2-135M, with tokenizing and the reference's pass",
    "embedding": "Embedding Sentences with all-MiniLM-L6-v2, from text to vectors",
    "contrastive": "A contrastive step on NTREX's English and German, all-MiniLM-L6-v2",
    "tagging": "Training DistilBERT on WNUT 17",
    "choices": "Scoring Choices with SmolLM2-135M, from text to scores",
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@contextlib.contextmanager
def stored(rows, tokenizer: str, **columns) -> Iterator[varlen.Store]:
    with tempfile.TemporaryDirectory() as folder:
        yield varlen.prepare(
            rows, Path(folder, "store"), tokenizer=tokenizer, quiet=True, **columns
        )


def learner_of(model, objective: str, dtype: str, lr: float = peers.LR) -> Learner:
    return Learner(
        model, objective, OptimizerSection(lr=lr), TrainSection(dtype=dtype), World(DEVICE)
    )


def epoch(learner: Learner, loader) -> list[float]:
    return [learner.step(n, batches)[0].item() for n, batches in enumerate(steps_of(loader), 1)]


@contextlib.contextmanager
def predicting(name: str, dtype: str, **options) -> Iterator[Callable[[pa.Table], pa.Table]]:
    """`varlen.predict`, but with the model loaded once, as the peers have it."""
    with scoring_context(None, dtype, None, quiet=True) as context:
        scored = ScoredModel(name, context)
        predictor = Predictor(
            scored, scored.objective_request(None), Batching(None, None, None), context, True
        )

        def predict(rows: pa.Table) -> pa.Table:
            tables = []
            with contextlib.ExitStack() as stack:
                predictor.run(predictor.open(rows, options, None, stack), Tables(tables.append).add)
            return pa.concat_tables(tables)

        yield predict


def timed(call: Callable) -> tuple[float, object]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def best_of(
    contender: Callable[[int], Callable], sizes: tuple[int, ...], *trial: object
) -> tuple[int, Callable]:
    """The batch size at which it is fastest, when called with `trial`."""
    calls = {size * SCALE: contender(size * SCALE) for size in sizes}
    size = min(calls, key=lambda size: timed(partial(calls[size], *trial))[0])
    return size, calls[size]


def limit_of(model, dtype: str, products: int) -> float:
    """Tokens a second, if nothing ran but so many products for each of the blocks' layers."""
    layers = (layer for block in transformer_blocks(model) for layer in block.modules())
    weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, torch.nn.Linear))
    return best_rate(get_dtype(dtype), DEVICE) / (2 * products * weights)


def in_turns(contenders: dict[str, Callable], rounds: int = 2) -> tuple[dict, dict]:
    """Each one's least seconds, and its result. A call takes seconds, and waits for its device."""
    turns = [{name: timed(call) for name, call in contenders.items()} for _ in range(rounds)]
    seconds = {name: min(turn[name][0] for turn in turns) for name in contenders}
    return seconds, {name: result for name, (_, result) in turns[0].items()}


def dpo() -> Iterator[list]:
    size = 4 * SCALE
    pairs = make_files.pairs(DATA)[: 3 * size * SCALE]
    for dtype in DTYPES:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        start = time.perf_counter()
        with stored(pairs, SMOLLM2, separator="\n") as store:
            learner = learner_of(model, "dpo", dtype)
            options = {
                "batch_size": size,
                "shuffle": False,
                "share_prefixes": True,
                "device": DEVICE,
            }
            loader = LoaderWithReference(varlen.Loader(store, **options))
            loader.compute(learner, steps_of(varlen.Loader(store, **options)), lambda _: None)
            losses = epoch(learner, loader)
        ours = time.perf_counter() - start
        del model, learner
        runs = {ahead: peers.trl_dpo(SMOLLM2, pairs, dtype, size, ahead) for ahead in (True, False)}
        ahead = min(runs, key=runs.get)
        theirs, expected = runs[ahead]
        np.testing.assert_allclose(losses[:3], expected[:3], atol=TOLERANCE[dtype])
        peer = f"TRL, with {'the reference computed first' if ahead else 'a second model'}"
        yield [dtype, peer, "pairs/s", len(pairs) / theirs, len(pairs) / ours]


def sentences() -> list[str]:
    answers = map(json.loads, make_files.lines(DATA / "gsm8k" / "test.jsonl")[:256])
    return make_files.lines(DATA / "ntrex" / "eng.txt")[:768] + [r["answer"][:600] for r in answers]


def embedding() -> Iterator[list]:
    from sentence_transformers import SentenceTransformer

    texts = sentences() * SCALE**2
    table, trial = pa.table({"text": texts}), texts[::2]
    for dtype in DTYPES:
        model = SentenceTransformer(MINILM, model_kwargs={"dtype": get_dtype(dtype)})
        tokens = int(model.preprocess(texts)["attention_mask"].sum())
        size, call = best_of(lambda n, m=model: partial(m.encode, batch_size=n), (16, 64), trial)
        contenders = {f"sentence-transformers, batches of {size}": partial(call, texts)}
        for kind, (file, against) in ONNX_MODELS.items():
            if ON_GPU or against != dtype:
                continue
            encode = peers.onnx_encoder(MINILM_ONNX, f"onnx/{file}.onnx", model.max_seq_length)
            size, call = best_of(lambda n, e=encode: partial(e, size=n), (4, 16), trial)
            contenders[f"ONNX Runtime in {kind}, batches of {size}"] = partial(call, texts)
        with predicting(MINILM, dtype) as predict:
            seconds, results = in_turns(contenders | {"varlen": partial(predict, table)})
        ours = np.stack(results["varlen"]["embedding"].to_numpy())
        limit = limit_of(model, dtype, 1)
        for name in contenders:
            least = 0.9 if "int8" in name else 1 - TOLERANCE[dtype] / 10
            assert (ours * results[name]).sum(1).min() > least, name
            rates = tokens / seconds[name], tokens / seconds["varlen"]
            yield [dtype, name, "tokens/s", *rates, limit]


def contrastive_step(pairs: list[dict], dtype: str, **settings) -> Callable[[], float]:
    learner = learner_of(
        transformers.AutoModel.from_pretrained(MINILM, **settings), "embedding", dtype, 0
    )
    with stored(pairs, MINILM, text="english", text_pair="german") as store:
        options = {"max_tokens": 2048 * SCALE**2, "batches_per_step": len(pairs), "device": DEVICE}
        (batches,) = steps_of(varlen.Loader(store, **options))
    return lambda: learner.step(1, batches)[0].item()


def contrastive() -> Iterator[list]:
    from sentence_transformers import SentenceTransformer

    pairs = make_files.translations(DATA)[: 128 * SCALE]
    for dtype in DTYPES:
        plain = SentenceTransformer(MINILM, config_kwargs=NO_DROPOUT).train()
        expected = peers.cached_contrastive_step(plain, pairs, dtype, 32)()
        assert abs(contrastive_step(pairs, dtype, **NO_DROPOUT)() - expected) < TOLERANCE[dtype]
        peer = partial(
            peers.cached_contrastive_step, SentenceTransformer(MINILM).train(), pairs, dtype
        )
        size, theirs = best_of(peer, (16, 32))
        seconds, _ = in_turns({"peer": theirs, "varlen": contrastive_step(pairs, dtype)})
        name = f"sentence-transformers' cached loss, parts of {size}"
        yield [dtype, name, "pairs/s", *(len(pairs) / s for s in seconds.values())]


def tagging() -> Iterator[list]:
    size, file = 32 * SCALE, DATA / "wnut17" / "train.conll"
    blocks = [block.splitlines() for block in re.split(r"\n\s*\n", file.read_text().strip())]
    columns = (zip(*(line.split("\t") for line in block), strict=True) for block in blocks)
    rows = [{"words": list(words), "tags": list(tags)} for words, tags in columns][: 10 * size]
    with stored(rows, DISTILBERT) as store:
        samples = [{key: values.tolist() for key, values in sample.items()} for sample in store]

        def model():
            torch.manual_seed(0)
            auto = transformers.AutoModelForTokenClassification
            return auto.from_pretrained(DISTILBERT, num_labels=store.num_labels)

        few = varlen.Loader(store, batch_size=size, shuffle=False, layout="padded")
        expected = model().eval()(**next(iter(few))).loss.item()
        for dtype in DTYPES:
            learner = learner_of(model(), "token_classification", dtype)
            batch = next(iter(varlen.Loader(store, batch_size=size, shuffle=False, device=DEVICE)))
            with learner.inferring() as run:
                found = run(learner.objective.sums, batch)["loss"].item() / batch.step_loss_tokens
            assert abs(found - expected) < TOLERANCE[dtype]
            ours, theirs = [], []
            for _ in range(2):
                theirs.append(peers.trainer_tagging(model(), DISTILBERT, samples, dtype, size))
                fresh, start = model(), time.perf_counter()
                learner = learner_of(fresh, "token_classification", dtype)
                epoch(learner, varlen.Loader(store, batch_size=size, device=DEVICE))
                ours.append(time.perf_counter() - start)
            rates = (store.num_tokens / min(each) for each in (theirs, ours))
            yield [
                dtype,
                "`Trainer`, grouped by length",
                "tokens/s",
                *rates,
                limit_of(fresh, dtype, 3),
            ]


def choices() -> Iterator[list]:
    questions = make_files.choices(DATA)[: 24 * SCALE]
    table, tokenizer = (
        pa.Table.from_pylist(questions),
        transformers.AutoTokenizer.from_pretrained(SMOLLM2),
    )
    for dtype in DTYPES:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=get_dtype(dtype))
        peer = partial(peers.stock_choices, model.to(DEVICE), tokenizer, questions)
        size, theirs = best_of(lambda n, peer=peer: partial(peer, n), (5, 20))
        with predicting(
            SMOLLM2, dtype, text="question", choices="options", separator="\n"
        ) as predict:
            seconds, results = in_turns({"peer": theirs, "varlen": partial(predict, table)})
        ours = np.concatenate(results["varlen"]["scores"].to_numpy())
        np.testing.assert_allclose(ours, results["peer"], rtol=TOLERANCE[dtype])
        rates = (len(questions) / each for each in seconds.values())
        yield [dtype, f"stock, sorted, batches of {size}", "questions/s", *rates]


def peak_of_predict(rows: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        texts = itertools.islice(itertools.cycle(sentences()[:768]), rows)
        with Path(folder, "in.txt").open("w") as file:
            file.writelines(f"{text}\n" for text in texts)
        # Batches are as large with short texts, and fewer.
        options = {"dtype": DTYPES[-1], "max_length": 8, "quiet": True}
        varlen.predict(MINILM, file.name, Path(folder, "out.parquet"), **options)
    return peak_bytes() / 2**20


def peak_of_contrastive(pairs: int) -> float:
    contrastive_step(make_files.translations(DATA)[:pairs], DTYPES[-1])()
    return peak_bytes() / 2**20


def memory() -> None:
    table = []
    for name, peak, counts in [
        ("`predict`, by rows", peak_of_predict, (2000, 20000)),
        ("A contrastive step, by pairs", peak_of_contrastive, (64, 640)),
    ]:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = pool.map(peak, counts, chunksize=1)
        table.append([name, counts[0], peaks[0], counts[1], peaks[1]])
    header = ["Work", "Few", "MiB", "Many", "MiB"]
    title = f"A process's peak memory, MiniLM in {DTYPES[-1]}"
    report("objectives-memory", title, header, table, DEVICE)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (dpo, embedding, contrastive, tagging, choices)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=[*parts, "memory"])
    chosen = parser.parse_args().parts
    present("ntrex")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in (name for name in chosen if name != "memory"):
        # A row ends with the peer's rate, ours, and perhaps the limit.
        rows = [[*row[:5], *(rate / row[3] for rate in row[4:])] for row in parts[name]()]
        header = ["dtype", "Peer", "In", "The peer", "varlen", "Ratio", "Ratio at the limit"]
        header = header[: len(rows[0])]
        report(f"objectives-{name}", TITLES[name] + LEFT_OUT, header, rows, DEVICE)
    if "memory" in chosen:
        memory()
