"""The figures that the README and docs/performance.md quote, each read from a published table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

Tables = Mapping[str, str]


def figure(tables: Tables, table: str, row: str, column: str) -> float:
    """The first number in a cell. `row` is how the row begins, with " | " between its cells.

    A "*" in `row` stands for any text within a cell.
    """
    start = re.compile("[^|]*".join(map(re.escape, row.split("*"))))
    lines = [line for line in tables.get(table, "").splitlines() if line.startswith("|")]
    grid = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    for cells in grid[2:]:
        if start.match(" | ".join(cells)) and column in grid[0]:
            number = re.match(r"[\d,.]+", cells[grid[0].index(column)])
            if number:
                return float(number[0].replace(",", ""))
    raise LookupError(f'benchmarks/headlines.py: {table} has no "{column}" in the row "{row}"')


@dataclass(frozen=True)
class Ratio:
    """varlen's speed as a multiple of a peer's: one cell, or one cell divided by another."""

    work: str
    peer: str
    page: str
    table: str
    cell: tuple[str, str]
    over: tuple[str, str] | None = None

    def value(self, tables: Tables) -> float:
        divisor = figure(tables, self.table, *self.over) if self.over else 1
        return figure(tables, self.table, *self.cell) / divisor

    def row(self, tables: Tables, folder: str) -> str:
        value, device = self.value(tables), "H100" if self.table.endswith(".cuda") else "CPU"
        digits = 0 if value >= 10 else 1 if value >= 2 else 2
        shown = f"{value:.{digits}f}".removesuffix("0" if digits == 2 else "")
        link = f"[{self.work}]({folder}/{self.page}.md)"
        return f"| {link} | {device} | {self.peer} | {shown}× |\n"


GROUPED = "`transformers`, batches grouped by length"
RATE = "Real tokens/s"

# fmt: off
IN_README = [
    Ratio("Training a 135M Llama", GROUPED, "training", "train_135M_fp32.cpu",
          ("GSM8K | padded, grouped", "varlen is ×")),
    Ratio("Training a 1B Llama", GROUPED, "training", "train_1B_bf16.cuda",
          ("GSM8K | varlen |", RATE), ("GSM8K | padded, grouped", RATE)),
    Ratio("Training a 1B Llama", "The same, with Liger's kernels", "training", "train_1B_bf16.cuda",
          ("GSM8K | varlen |", RATE), ("GSM8K | grouped by length, with Liger", RATE)),
    *(Ratio(f"LoRA in {dtype}", "A PEFT loop, batches grouped by length", "lora",
            f"lora_{dtype}.cpu", ("varlen |", "Ratio")) for dtype in ("bf16", "fp32")),
    Ratio("DPO", "TRL", "objectives", "objectives-dpo.cpu", ("fp32", "Ratio")),
    Ratio("`SFTTrainer` with `varlen.patch`", "The same script without it", "trl", "one-line.cpu",
          ("`SFTTrainer`", "Padded to the longest"), ("`SFTTrainer`", "With the line")),
    Ratio("Tokenizing code to disk, GPT-2", "`datasets`", "prepare", "prepare.cpu",
          ("Code, GPT-2", "× peer")),
]
OTHERS = [
    Ratio("A step on rollouts with a few-shot prompt", "varlen without shared prefixes", "sharing",
          "sharing-step.cpu", ("Few-shot groups", "Gain")),
    Ratio("Contrastive training", "sentence-transformers", "objectives",
          "objectives-contrastive.cpu", ("fp32", "Ratio")),
    Ratio("Embedding texts", "sentence-transformers", "objectives", "objectives-embedding.cpu",
          ("fp32 | sentence", "Ratio")),
    Ratio("Training Mamba 2", GROUPED, "hybrids", "hybrid-steps.cpu", ("Mamba 2", "× stock")),
    Ratio("Attention on GSM8K's lengths", "SDPA, one call per sample", "attention", "attention.cpu",
          ("GSM8K", "× SDPA")),
    Ratio("Tokenizing code to disk, BERT", "`datasets`", "prepare", "prepare.cpu",
          ("Code, BERT", "× peer")),
    Ratio("Tokenizing chats of ten turns", "`datasets` and `apply_chat_template`", "prepare",
          "prepare-chats.cpu", ("GSM8K five times", "× peer")),
    Ratio("Loading flat batches", "`datasets` and `DataCollatorWithFlattening`", "loader",
          "loader-throughput.cpu", ("varlen |", "Flat, 16,384"), ("datasets", "Flat, 16,384")),
    Ratio("Loading flat batches", "A hand-written NumPy loader", "loader", "loader-throughput.cpu",
          ("varlen |", "Flat, 16,384"), ("Hand-written", "Flat, 16,384")),
    Ratio("Loading from S3, with an empty cache", "litdata, whole samples", "remote",
          "remote-cold.cpu", ("varlen, `shuffle", "MB/s"), ("litdata, whole", "MB/s")),
    Ratio("The pause for a checkpoint on a disk", "torch's `dcp.async_save`", "checkpoint",
          "checkpoint.cpu", ("A disk | `dcp.async", "Pause"), ("A disk | varlen", "Pause")),
    Ratio("Batching instances", "`DataLoader` with a NumPy collator", "instances",
          "instances_batches.cpu", ("DataLoader, NumPy collator, 0", "varlen's speed over it")),
    *(Ratio("`pack_sequence`", "The best of torch and torchrua", "ragged", f"ragged_large.{device}",
            ("pack_sequence |", "× best peer")) for device in ("cpu", "cuda")),
    *(Ratio("`swiglu` in bf16, forward and backward", "torch", "activation",
            f"activation-fused.{device}", ("swiglu | bf16", "torch"), ("swiglu | bf16", "varlen"))
      for device in ("cpu", "cuda")),
]
# Each of these is listed for as long as its table has the peer ahead.
CONTESTED = [
    *(Ratio("Embedding texts", f"ONNX Runtime in {theirs}", "objectives",
            "objectives-embedding.cpu", (f"* | ONNX Runtime in {theirs}", "Ratio"))
      for theirs in ("int8", "fp32")),
    Ratio("The pause for a run's first checkpoint", "torch's `dcp.async_save`", "checkpoint",
          "checkpoint.cpu", ("A disk | `dcp.async", "First pause"),
          ("A disk | varlen", "First pause")),
    Ratio("`pad_sequence` of a list, with backward", "torchrua", "ragged", "ragged_large.cuda",
          ("pad_sequence + backward", "× best peer")),
    Ratio("A mean by index, into a million groups", "torch's `index_add_`", "ragged",
          "ragged_index.cpu", ("1,000,000 to 1,000,000, D=1 | mean", "× best")),
    Ratio("A sum by index of 2,000 rows", "torch's `index_add_`", "ragged", "ragged_index.cpu",
          ("2,000 to 64, D=64 | sum", "× best")),
    *(Ratio(f"The slowest activation, {column}", "torch", "activation", table, ("lowest", column))
      for table, column in (("activation-small.cpu", "fp16 backward"),
                            ("activation-small.cpu", "fp32 forward"),
                            ("activation-large.cuda", "fp32 backward"))),
    Ratio("`swiglu` in fp16 on 2²⁴ elements, into fresh memory", "torch", "activation",
          "activation-swiglu.cpu", ("2^24 | fp16", "against torch")),
    *(Ratio("The slowest activation on 64 elements", "torch", "activation",
            f"activation-calls.{device}", ("highest", "torch"), ("highest", "varlen"))
      for device in ("cpu", "cuda")),
]
# fmt: on


def summaries(tables: Tables) -> dict[str, str]:
    """The text for each summary's place in the docs."""

    def listing(ratios: list[Ratio], folder: str = "benchmarks") -> str:
        header = "| Work | On | Compared with | varlen's speed |\n|---|---|---|---|\n"
        return header + "".join(ratio.row(tables, folder) for ratio in ratios)

    return {
        "headlines": listing(IN_README, "docs/benchmarks"),
        "summary": listing(IN_README + OTHERS),
        "peer-wins": listing([ratio for ratio in CONTESTED if ratio.value(tables) < 1]),
    }
