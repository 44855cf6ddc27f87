"""List the available ideas and tracks."""

import ast

from stagebench import tracks
from stagebench.idea.loader import LoadedIdea, create_bundled_track
from stagebench.idea.sources import find_known_ideas, snapshot_source_file
from stagebench.records.source_code import SourceCode
from stagebench.user_code import describe_error


def list_idea_rows() -> list[dict[str, str]]:
    idea_rows = []
    for idea_name, path in sorted(find_known_ideas().items()):
        try:
            source = snapshot_source_file(path)
            loaded_idea = LoadedIdea(SourceCode(idea=(source,)))
            with loaded_idea.sandbox.activate_imports():
                loaded_idea.load()
            track_name, compatible_tracks = (
                loaded_idea.track.name,
                ", ".join(loaded_idea.arms["idea"].fits or ["any"]),
            )
            description = ast.get_docstring(ast.parse(source.files[path.name])) or ""
        except Exception as error:  # one invalid file must not abort the listing
            track_name, compatible_tracks, description = (
                "",
                "",
                f"cannot be loaded: {describe_error(error)}",
            )
        idea_rows.append(
            {
                "idea": idea_name,
                "track": track_name,
                "fits": compatible_tracks,
                "about": description.partition("\n")[0],
            }
        )
    return idea_rows


def list_track_rows() -> list[dict[str, str]]:
    return [
        {
            "track": track.name,
            "model": track.model_name,
            "metric": track.metrics[0].name,
            "about": (track.__doc__ or "").partition("\n")[0],
        }
        for track in map(create_bundled_track, tracks.BUNDLED)
    ]
