import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

from tests.data.prepare.making import TEXTS, ids_of, labels_of, prepare, prose, skipped_in, texts_of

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
    "json": lambda _: pa.table({"text": pa.array(map(json.dumps, TEXTS), pa.json_())}),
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


def test_a_saved_dataset_is_read_without_what_map_left_beside_it(tmp_path, out):
    import datasets

    folder = as_saved_dataset(tmp_path)
    datasets.load_from_disk(folder).map(lambda row: {"text": row["text"].upper()})
    assert list(folder.glob("cache-*.arrow"))
    assert texts_of(prepare(folder, out)) == TEXTS


def test_the_splits_of_a_saved_dataset_are_not_mixed(tmp_path, out):
    import datasets

    rows = as_dataset(tmp_path)
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(folder := tmp_path / "saved")
    with pytest.raises(ValueError, match=r"several splits; pick from .*test, .*train"):
        prepare(folder, out)
    assert texts_of(prepare(folder / "train", out)) == TEXTS


@pytest.mark.parametrize("form", ["list of json", "json", "json in a struct", "map", "arrays"])
def test_a_chat_in_any_arrow_type_gives_what_its_dicts_give(tmp_path, out, form):
    call = {"name": "add", "terms": [1, 2]}
    message = {"role": "assistant", "content": "a", "tool_calls": [call]}
    if form == "map":
        message = {"role": "assistant", "content": "a"}
        column = pa.array([[message]], pa.list_(pa.map_(pa.string(), pa.string())))
    elif form == "json":
        column = pa.array([json.dumps([message])], pa.json_())
    elif form == "list of json":
        column = pa.ListArray.from_arrays([0, 1], pa.array([json.dumps(message)], pa.json_()))
    elif form == "json in a struct":
        calls = pa.ListArray.from_arrays([0, 1], pa.array([json.dumps(call)], pa.json_()))
        struct = pa.StructArray.from_arrays([["assistant"], ["a"], calls], list(message))
        column = pa.ListArray.from_arrays([0, 1], struct)
    else:
        column = pa.array([[message]])
    table = pa.table({"messages": column})
    given = (
        table.to_pandas().to_dict("records") if form == "arrays" else as_parquet(tmp_path, table)
    )
    template = "{% for m in messages %}{{ m.content }}{{ m.get('tool_calls') }}\n{% endfor %}"
    plain = prepare([{"messages": [message]}], tmp_path / "plain", chat_template=template)
    assert ids_of(prepare(given, out, chat_template=template)) == ids_of(plain)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view])
def test_a_path_takes_an_item_of_each_list_that_has_it(out, kind):
    lists = pa.array([["x"], ["a", "b"], None, ["c"], ["d", "e", "f"]], kind(pa.string()))
    assert texts_of(prepare(pa.table({"m": lists[1:]}), out, text="m.1")) == ["b", "e"]


def test_a_decimal_label_is_a_number(out):
    table = pa.table({"text": ["a", "b"], "label": [Decimal("1.50"), Decimal("-2.25")]})
    assert labels_of(prepare(table, out)) == [1.5, -2.25]


def test_a_column_that_is_there_twice_is_not_called_missing(out):
    with pytest.raises(ValueError, match='more than one column "text"'):
        prepare(pa.table([["a"], ["b"]], names=["text", "text"]), out, text="text")
