"""Create source snapshots of the requested ideas and track."""

from pathlib import Path

from stagebench import tracks
from stagebench.errors import BadInput, find_duplicate, make_unknown_name_error
from stagebench.idea.notebook import SourceWriter
from stagebench.idea.sources import find_idea, snapshot_source_file, split_components
from stagebench.options import IdeaName, Options
from stagebench.records.source_code import Corpus, Source, SourceCode, Table, TableOptions

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".parquet", ".json", ".jsonl"}


def require_idea(idea: object) -> None:
    components = split_components(idea) if idea else []
    if not components or not all(isinstance(component, IdeaName) for component in components):
        raise BadInput(f"idea must be a name, a path or an Idea class, got {idea!r}")


def read_source_code(idea: IdeaName, options: Options) -> SourceCode:
    require_idea(idea)
    source_writer = SourceWriter()
    track = _read_track(options, source_writer)
    base_sources, baseline_sources, studied_sources = (
        tuple(_read_idea(component, source_writer) for component in split_components(idea_name))
        if idea_name
        else ()
        for idea_name in (options.on, options.baseline, idea)
    )
    for arm_components in (base_sources + studied_sources, base_sources + baseline_sources):
        if component := find_duplicate(arm_components):
            raise BadInput(f"the idea {component.name} occurs in one arm twice")
    return SourceCode(
        idea=base_sources + studied_sources,
        baseline=base_sources + baseline_sources,
        head_to_head=bool(baseline_sources),
        track=track,
    )


def is_data_file(track: object) -> bool:
    return isinstance(track, str | Path) and Path(track).suffix not in ("", ".py")


def _read_idea(component: str | Path | type, source_writer: SourceWriter) -> Source:
    return (
        source_writer.generate_source(component, "Idea")
        if isinstance(component, type)
        else find_idea(component)
    )


def _read_track(
    options: Options, source_writer: SourceWriter
) -> str | Source | Table | Corpus | None:
    track = next(iter(options.tracks), None)
    if options.provided_table_options and not is_data_file(track):
        raise BadInput(
            f"--{next(iter(options.provided_table_options))} requires a table, "
            "as in --track data.csv"
        )
    if track is None:
        return None
    if isinstance(track, type):
        return source_writer.generate_source(track, "Track")
    track_path = Path(track)
    if track_path.suffix == ".py":
        return snapshot_source_file(track_path)
    if not track_path.suffix:
        if str(track) not in tracks.BUNDLED:
            raise make_unknown_name_error("track", str(track), tracks.BUNDLED)
        return str(track)
    if options.target:
        from stagebench.tables.examples import read_examples

        return read_examples(track_path, TableOptions(**options.provided_table_options))
    if options.provided_table_options or TABLE_SUFFIXES & {
        suffix.lower() for suffix in track_path.suffixes[-2:]
    }:
        raise BadInput(f"{track} is a table, so specify the column to predict with --target")
    from stagebench.tables.corpus import read_corpus

    return read_corpus(track_path)
