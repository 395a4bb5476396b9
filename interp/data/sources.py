"""Turn whatever the user names as a source into its name and its content."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from interp.data.grid import Grid, IsHeader
from interp.data.schema import Options
from interp.data.text_files import read_delimited, read_json
from interp.data.workbooks import read_workbook
from interp.errors import InterpError

BUILTIN = Path(__file__).with_name("builtin.csv")
HUB = {  # name: (id, config, split)
    "popqa": ("akariasai/PopQA", None, "test"),
    "triviaqa": ("mandarjoshi/trivia_qa", "rc.nocontext", "validation"),
    "hotpotqa": ("hotpotqa/hotpot_qa", "distractor", "validation"),
    "nq": ("google-research-datasets/nq_open", None, "validation"),
}
DELIMITED = (".csv", ".tsv", ".tab", ".txt", "")
JSON = (".json", ".jsonl", ".ndjson")
WORKBOOK = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")


@dataclass(frozen=True)
class Source:
    name: str  # short, for results and figures
    title: str  # for messages
    content: Any  # a Grid, or lists and dicts whose shape the reader has yet to judge
    is_file: bool = False


def load(source: Any, options: Options, is_header: IsHeader) -> Source:
    """Read `source`. `is_header` picks the delimiter of a text file and the sheet of a workbook."""
    if isinstance(source, str) and not os.path.isfile(source):
        if source.lower() == "builtin":
            return Source("builtin", "The built-in set", read_delimited(BUILTIN, Options(), lambda header: True))
        if source.lower() in HUB:
            return Source(source.lower(), source, _from_dataset(_download(source.lower())))
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        try:
            return Source(path.stem, str(path), _read_file(path, options, is_header), is_file=True)
        except OSError as error:
            raise InterpError(f"Cannot read {path}: {error.strerror or error}.") from error
    if isinstance(source, pd.DataFrame):
        return Source(str(source.attrs.get("name", "table")), "The DataFrame", _from_frame(source))
    datasets = sys.modules.get("datasets")  # slow to import, and whoever holds a Dataset has imported it
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise InterpError(f"The data set has the splits {list(source)}: pass one of them.")
    if datasets and isinstance(source, datasets.Dataset):
        return Source(source.info.dataset_name or "table", "The Dataset", _from_dataset(source))
    if isinstance(source, Mapping):
        return Source("table", "The dict", source)
    if isinstance(source, Iterable) and not isinstance(source, bytes) and not hasattr(source, "read"):
        return Source("table", "The list", list(source))
    raise InterpError(f"Cannot read a {type(source).__name__}: give a path, a DataFrame, a Dataset or a list.")


def _read_file(path: Path, options: Options, is_header: IsHeader) -> Any:
    if path.is_dir():
        raise InterpError(f"{path} is a folder: name a file in it.")
    if not path.exists():
        raise InterpError(f"There is no file {str(path)!r}. Give a path, or one of: builtin, {', '.join(HUB)}.")
    suffix = path.suffix.lower()
    if suffix in DELIMITED:
        return read_delimited(path, options, is_header)
    if suffix in JSON:
        return read_json(path, options)
    if suffix in WORKBOOK:
        return read_workbook(path, options, is_header)
    if suffix in PARQUET:
        try:
            return _from_arrow(pq.read_table(path), "record", first=1)
        except pa.ArrowException as error:
            raise InterpError(f"{path} is truncated, or is not a Parquet file.") from error
    raise InterpError(f"Cannot read {suffix} files such as {path}: save it as CSV, TSV, JSON, Parquet or xlsx.")


def _download(name: str) -> Any:
    import datasets

    repository, config, split = HUB[name]
    try:
        return datasets.load_dataset(repository, config, split=split)
    except Exception as error:  # datasets, the hub client and its HTTP library have no base class in common
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InterpError(
            f"Cannot load {name} ({repository}) from the Hugging Face hub: {reason.rstrip('.')}. "
            "Check the connection, or give the path of a copy."
        ) from error


def _from_frame(frame: pd.DataFrame) -> Grid:
    places = [f"index {label!r}" for label in frame.index.tolist()]
    if not frame.index.is_unique:
        places = [f"position {position}" for position in range(len(frame))]
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    flat = frame.reset_index(level=named) if named else frame
    return Grid(list(flat.columns), places, lambda position: flat.iloc[:, position].tolist())


def _from_arrow(table: pa.Table, unit: str, *, first: int) -> Grid:
    places = [f"{unit} {first + index}" for index in range(table.num_rows)]
    return Grid(table.column_names, places, lambda position: table.column(position).to_pylist())


def _from_dataset(dataset: Any) -> Grid:
    grid = _from_arrow(dataset.with_format("arrow")[:], "index", first=0)

    def column(position: int) -> list[Any]:
        # A ClassLabel's codes follow the order of its names, so 0 may well stand for "true".
        names = getattr(dataset.features[grid.header[position]], "names", None)
        values = grid.column(position)
        return [None if code is None or code < 0 else names[code] for code in values] if names else list(values)

    return Grid(grid.header, grid.places, column)
