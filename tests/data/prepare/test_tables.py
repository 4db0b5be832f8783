import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

from tests.data.prepare.making import TEXTS, ids_of, prepare, prose, skipped_in, texts_of

TABLE = pa.table({"id": range(len(TEXTS)), "Text": TEXTS})


def as_parquet(folder, table=TABLE, **options):
    pq.write_table(table, folder / "a.parquet", **options)
    return folder / "a.parquet"


def as_feather(folder):
    pyarrow.feather.write_feather(TABLE, folder / "a.arrow", chunksize=2)
    return folder / "a.arrow"


def as_saved_dataset(folder):
    as_dataset(folder).save_to_disk(folder / "saved", num_shards=2)
    return folder / "saved"


def as_dataset(_):
    import datasets

    backwards = datasets.Dataset.from_dict({"text": TEXTS[::-1]})
    return backwards.select(range(len(TEXTS) - 1, -1, -1))


def reusing_one_dict(_):
    row = {}
    for row["text"] in TEXTS:
        yield row


INPUTS = {
    "parquet": as_parquet,
    "feather": as_feather,
    "saved dataset": as_saved_dataset,
    "dataset": as_dataset,
    "iterable dataset": lambda _: as_dataset(_).to_iterable_dataset(),
    "table": lambda _: TABLE,
    "dictionary": lambda _: pa.table({"text": TABLE["Text"].dictionary_encode()}),
    "binary": lambda _: pa.table({"text": TABLE["Text"].cast(pa.binary())}),
    "batches": lambda _: TABLE.to_reader(2),
    "frame": lambda _: TABLE.to_pandas(),
    "mixed frame": lambda _: pd.DataFrame({"text": TEXTS, "other": [1, *TEXTS[1:]]}),
    "dicts": lambda _: TABLE.to_pylist(),
    "generator": reusing_one_dict,
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kind_of_table_gives_the_same_samples(tmp_path, out, kind):
    assert texts_of(prepare(INPUTS[kind](tmp_path), out)) == TEXTS


def test_parquet_is_shared_out_by_row_groups_and_keeps_its_row_numbers(tmp_path, out):
    texts = [text.encode() for text in prose(400)]
    texts[333] = b"\xff"
    file = as_parquet(tmp_path, pa.table({"text": texts}), row_group_size=50)
    store = prepare(file, out, on_error="skip", shard_mb=0.005)
    assert texts_of(store) == [text.decode() for text in texts if text != b"\xff"]
    assert len(list(out.glob("shard-*"))) >= 4
    assert "a.parquet: row 334 (index 333): " in skipped_in(store)[0]


def test_a_table_changed_in_one_cell_is_other_input(out):
    texts = prose(300)
    first = prepare(pa.table({"text": texts}), out, shard_mb=0.01)
    assert prepare(pa.table({"text": texts}), out, shard_mb=0.01).fingerprint == first.fingerprint
    texts[200] = texts[200].replace("200", "201")
    with pytest.raises(ValueError, match="other input"):
        prepare(pa.table({"text": texts}), out, shard_mb=0.01)


def test_an_arrow_stream_cut_between_batches_is_refused(tmp_path, out):
    with pa.ipc.new_stream(file := tmp_path / "a.arrow", TABLE.schema) as writer:
        writer.write_table(TABLE)
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"a\.arrow is damaged or cut short"):
        prepare(file, out)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a\ud83d"}, "not valid UTF-8"),
        ({"text": 5}, "holds int 5, not text"),
        ({"body": "a"}, r"missing \(this row has: body\)"),
        ("a", "must be a dict"),
    ],
)
def test_a_bad_dict_is_named_by_its_row(out, row, cause):
    with pytest.raises(ValueError, match=rf"row 2 \(index 1\): .*{cause}"):
        prepare([{"text": "a"}, row], out, text="text")


def test_a_missing_column_of_a_table_lists_the_columns(tmp_path, out):
    with pytest.raises(ValueError, match=r'column "body" is missing \(it has: id, Text\)'):
        prepare(as_parquet(tmp_path), out, text="body")


def test_ids_may_be_lists_arrays_or_tensors(out):
    rows = [{"ids": ids} for ids in ([1, 2], np.array([3], np.uint8), torch.tensor([4, 5]), (6,))]
    assert ids_of(prepare(rows, out, tokenizer=None, tokens="ids")) == [[1, 2], [3], [4, 5], [6]]
