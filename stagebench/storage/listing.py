"""The data of a leaderboard, from one search of the store."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stagebench.errors import BadInput, warn_skipped_entry
from stagebench.storage.entries import KIND_TAG
from stagebench.storage.families import Family
from stagebench.storage.store import Store, translate_store_errors
from stagebench.storage.studies import Study, compute_study_q_values

_ENTRY_CLASS_BY_KIND: Mapping[str, type[Study] | type[Family]] = {"study": Study, "family": Family}


@dataclass
class Listing:
    """The readable studies and families of a store, each list oldest first."""

    studies: list[Study] = field(default_factory=list)
    rerun_ids: set[str] = field(default_factory=set)
    """The ids of the studies that repeat another study's settings and scores."""
    families: list[Family] = field(default_factory=list)
    unfinished: list[Study] = field(default_factory=list)
    q_values: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_store(cls, store: Store, previous_listing: "Listing | None" = None) -> "Listing":
        """Search `store`, reusing the reports that `previous_listing` has already read."""
        loaded_entries: list[Study | Family] = (
            [*previous_listing.studies, *previous_listing.families] if previous_listing else []
        )
        entry_by_version = {_get_version_key(entry): entry for entry in loaded_entries}
        listing, seen_ids, seen_identities = cls(), set(), set()
        with translate_store_errors(store.address):
            for run in store.search_runs(
                store.experiments.get_ids("studies"), f"tags.`{KIND_TAG}` LIKE '%'"
            ):
                entry = _ENTRY_CLASS_BY_KIND.get(run.data.tags[KIND_TAG], Study)(store, run)
                entry = entry_by_version.get(_get_version_key(entry), entry)
                if not entry.finished:
                    listing.unfinished += [entry] if isinstance(entry, Study) else []
                elif entry.id not in seen_ids and _is_readable(entry):
                    seen_ids.add(entry.id)
                    if isinstance(entry, Family):
                        listing.families.append(entry)
                        continue
                    listing.studies.append(entry)
                    # The rerun tag is insufficient: merged stores may contain several originals.
                    if entry.labels.rerun or entry.identity in seen_identities:
                        listing.rerun_ids.add(entry.id)
                    else:
                        seen_identities.add(entry.identity)
        listing.q_values = compute_study_q_values(listing.studies)
        return listing


def _get_version_key(entry: Study | Family) -> tuple[str, Any]:
    return entry.run.info.run_id, entry.run.info.end_time


def _is_readable(entry: Study | Family) -> bool:
    try:
        return entry.record is not None
    except BadInput as error:
        warn_skipped_entry(str(error))
        return False
