"""Nested and non-text Parquet columns."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import NESTED, NESTED_COLUMNS, parse_suggested_columns, read_texts

import charrnn


def test_parquet_lists_structs_and_maps_are_read_as_in_json():
    pairs = pa.array([[("k", "v")], [], [("k", "w")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.Table.from_pylist(NESTED).append_column("map", pairs), "a.parquet")
    with pytest.raises(charrnn.SettingError) as caught:
        read_texts(None, "a.parquet", column="by.last")
    actual = {
        name: read_texts(None, "a.parquet", column=name)
        for name in parse_suggested_columns(caught.value)
    }
    assert actual == NESTED_COLUMNS | {"map.k": ["v", "", "w"]}
    assert read_texts(None, "a.parquet", column="tags.2") == ["", "", "c"]
    with pytest.raises(charrnn.CharrnnError, match=r"row 1 .* as in parts\.1\.body"):
        read_texts(None, "a.parquet", column="parts")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([pa.array([b"caf\xe9"]).view(pa.string())], "not valid UTF-8"),
        ([pa.array([b"caf\xe9"])], "not valid UTF-8"),
        ([pa.array(["a"]), pa.array(["b"])], "two columns"),
        ([pa.array([2**62], pa.timestamp("us"))], "cannot be read as text"),
    ],
)
def test_non_text_column_error_names_cause(arrays, cause):
    pq.write_table(pa.table(arrays, names=["name"] * len(arrays)), "a.parquet")
    with pytest.raises(charrnn.CharrnnError, match=cause):
        read_texts(None, "a.parquet", column="name")
