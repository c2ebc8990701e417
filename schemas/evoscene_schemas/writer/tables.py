"""Builds the Arrow tables of the index, and turns them into Parquet and back."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Shaped


def list_column(values: Shaped[np.ndarray, "rows width"]) -> pa.Array:
    """Turns a matrix into a column with one list for each row."""
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, values.ravel())


def text_column(texts: Sequence[str]) -> pa.Array:
    """Makes a column that stores each distinct text once, and a number for each row."""
    code_of_text: dict[str, int] = {}
    codes = []
    for text in texts:
        codes.append(code_of_text.setdefault(text, len(code_of_text)))
    dictionary = pa.array(list(code_of_text), pa.string())
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32()), dictionary)


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Puts tables one below another. A column is null in the rows of a table that lacks it.

    A signal that is whole numbers in one episode, and has a gap or a fraction in another, becomes float64.
    """
    types_of_column = defaultdict(set)
    for table in tables:
        for field in table.schema:
            types_of_column[field.name].add(field.type)

    cast_tables = []
    for table in tables:
        fields = []
        for field in table.schema:
            is_mixed = len(types_of_column[field.name]) > 1
            fields.append(field.with_type(pa.list_(pa.float64())) if is_mixed else field)
        cast_tables.append(table.cast(pa.schema(fields), safe=False))
    return pa.concat_tables(cast_tables, promote_options="default")


def to_parquet(table: pa.Table) -> bytes:
    """Returns the bytes of a Parquet file that holds the table."""
    text_columns = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.combine_chunks(),
        sink,
        compression="zstd",
        use_dictionary=text_columns,
        # A list of instructions is long and repeats on every row, so it must stay in the dictionary.
        dictionary_pagesize_limit=1 << 30,
    )
    return sink.getvalue().to_pybytes()


def from_parquet(data: bytes) -> pa.Table:
    """Reads the table of a Parquet file, without its metadata."""
    return pq.ParquetFile(pa.BufferReader(data)).read().replace_schema_metadata()
