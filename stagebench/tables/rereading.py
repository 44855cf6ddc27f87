"""Reloading of a stored study's table or corpus, which the store only references by path."""

from pathlib import Path

from stagebench.errors import BadInput
from stagebench.records.source_code import Corpus, SourceCode, Table, TableOptions
from stagebench.tables.corpus import read_corpus
from stagebench.tables.examples import read_examples


def reload_track_data(source_code: SourceCode, data_path: str | Path | None = None) -> SourceCode:
    """Return `source_code` with its table or corpus reloaded.

    Read `data_path` if provided. Otherwise try the stored path, then a file of the same name in
    the current directory.
    """
    stored_track = source_code.track
    if not isinstance(stored_track, Table | Corpus):
        return source_code
    candidate_paths = (
        [Path(data_path)]
        if data_path
        else [Path(stored_track.path), Path(Path(stored_track.path).name)]
    )
    path = next(filter(Path.is_file, candidate_paths), None)
    if path is None:
        raise BadInput(
            f"the study's data file {candidate_paths[0]} does not exist: "
            "copy the file to the current directory"
        )
    reloaded_track: Table | Corpus
    if isinstance(stored_track, Table):
        table_options = TableOptions(
            **stored_track.model_dump(include={*TableOptions.model_fields})
        )
        reloaded_track = read_examples(path, table_options)
    else:
        reloaded_track = read_corpus(path)
    if reloaded_track.digest != stored_track.digest:
        raise BadInput(f"{path} has changed since the study ran")
    return source_code.model_copy(
        update={"track": reloaded_track.model_copy(update={"path": stored_track.path})}
    )
