"""A per-process cache of a track's data."""

from dataclasses import dataclass

from stagebench.errors import BadInput
from stagebench.idea.dependency_recorder import get_active_recorder, suspend_dependency_recording
from stagebench.idea.fingerprint import compute_fingerprint
from stagebench.idea.sandbox import Sandbox
from stagebench.records.base import Params, compute_json_digest
from stagebench.records.config import Config
from stagebench.records.plan import TEST_ROTATION_COUNT
from stagebench.records.training import Dependencies
from stagebench.tracks.base import Track
from stagebench.tracks.data import Splits
from stagebench.tracks.splitting import use_rotation
from stagebench.tracks.streams import Stream

CACHE_CAPACITY_BYTES = {"simulated": 32 * 2**20, "fixed": 256 * 2**20}
"""The cache size limits. The most recent data set is cached regardless of its size."""


@dataclass
class _CacheEntry:
    splits: Splits
    dependencies: Dependencies

    def __post_init__(self) -> None:
        self.nbytes = self.splits.nbytes
        self.version_sum = self._sum_tensor_versions()

    def is_current(self) -> bool:
        """Return False if a tensor was modified in place or a dependency has changed."""
        recorder = get_active_recorder()
        changed_dependencies = recorder and recorder.find_changed_dependencies(self.dependencies)
        return self._sum_tensor_versions() == self.version_sum and not changed_dependencies

    def _sum_tensor_versions(self) -> int:
        return sum(tensor._version for tensor in self.splits.tensors)


_data_cache: dict[str, _CacheEntry] = {}


class TrackData:
    """The data of one loaded track. `source_key` identifies its code, which `sandbox` holds."""

    def __init__(self, track: Track, source_key: str, sandbox: Sandbox) -> None:
        self._track = track
        self._source_key = source_key
        self._sandbox = sandbox
        self._cache = _data_cache
        self.varies_by_seed = track.simulated
        """Whether the data is known to differ between seeds."""

    def get_splits(self, track_params: Params, seed: int) -> Splits:
        is_simulated = self._track.simulated
        recorder = get_active_recorder()
        seed, rotation_index = (seed, 0) if is_simulated else (0, seed % TEST_ROTATION_COUNT)
        shared_key, rotation_key = (
            compute_json_digest(self._source_key, track_params, seed, key_rotation_index)
            for key_rotation_index in (None, rotation_index)
        )
        for cache_key in (shared_key, rotation_key):
            if cache_key in self._cache and self._cache[cache_key].is_current():
                if recorder:
                    recorder.add_dependencies(self._cache[cache_key].dependencies)
                self.varies_by_seed |= cache_key == rotation_key
                return self._cache[cache_key].splits
        with use_rotation(rotation_index) as rotation:
            splits, dependencies = self._create_splits(track_params, seed)
        self.varies_by_seed |= rotation.used
        if not splits.redraw:  # transforms may have state, which trainings must not share
            self._store_entry(
                rotation_key if rotation.used else shared_key, _CacheEntry(splits, dependencies)
            )
        return splits

    def _create_splits(self, track_params: Params, seed: int) -> tuple[Splits, Dependencies]:
        if is_bundled_track(self._track):
            with suspend_dependency_recording():
                return self._call_data_hook(track_params, seed), {}
        recorder = get_active_recorder()
        initial_fingerprint = compute_fingerprint(self._sandbox.modules, self._track)
        splits = self._call_data_hook(track_params, seed)
        # A later import of the track would lack the side effects of this `data` call.
        if (
            not recorder
            or compute_fingerprint(self._sandbox.modules, self._track) != initial_fingerprint
        ):
            self._cache = {}
        return splits, recorder.get_dependencies() if recorder else {}

    def _call_data_hook(self, track_params: Params, seed: int) -> Splits:
        with Stream(seed, "data"):
            splits = self._track.data(Config(track_params))
        if not isinstance(splits, Splits):
            raise BadInput(f"data() must return Splits, got {type(splits).__name__}")
        return splits

    def _store_entry(self, cache_key: str, entry: _CacheEntry) -> None:
        self._cache.pop(cache_key, None)
        capacity_bytes = CACHE_CAPACITY_BYTES["simulated" if self._track.simulated else "fixed"]
        while sum(cached_entry.nbytes for cached_entry in self._cache.values()) > capacity_bytes:
            del self._cache[next(iter(self._cache))]
        self._cache[cache_key] = entry


def is_bundled_track(track: Track) -> bool:
    return type(track).__module__.startswith("stagebench.tracks.")
