"""Temporary checkouts of a revision and the working tree. The repository is never modified."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from stagebench.backends.script.command import Checkout
from stagebench.cache.files import (
    SOURCE_SUFFIXES,
    compute_file_digest,
    is_virtual_environment,
    walk_files,
)
from stagebench.errors import BadInput
from stagebench.records.base import ARMS, Arm, compute_json_digest
from stagebench.records.plan import Revisions
from stagebench.storage import owners
from stagebench.storage.address import Address

MAX_COPY_BYTES = 2**27
"""The size limit for copying an ignored path. A larger path is symlinked to the working tree."""
MAX_SCRIPT_BYTES = 2**20
MAX_WATCHED_FILES = 1000
_SUBMODULE_MODE = "160000"
_EXCLUDED_NAMES = (".git", "__pycache__")


@contextmanager
def create_checkouts(
    revision: str, store_address: Address
) -> Iterator[tuple[dict[Arm, Checkout], Revisions]]:
    """Yield a temporary checkout for each arm, and their commits.

    The working tree is copied too, so that edits cannot affect the study and scripts cannot modify
    the working tree.
    """
    working_tree = Path(
        _run_git(
            Path(),
            "rev-parse",
            "--show-toplevel",
            error_message="--git requires the current directory to be in a git repository",
        )
    )
    unknown_revision_message = f"no revision {revision!r} in this repository. In CI, run git fetch"
    commit = _run_git(
        working_tree,
        "rev-parse",
        "--verify",
        "--end-of-options",
        f"{revision}^{{commit}}",
        error_message=unknown_revision_message,
    )
    head_commit = _run_git(working_tree, "rev-parse", "HEAD")
    relative_cwd = Path.cwd().resolve().relative_to(working_tree)
    store_prefixes = _get_store_prefixes(store_address)
    unignored_paths, ignored_paths = (
        [
            relative_path
            for relative_path in _list_files(working_tree, "--exclude-standard", *flags)
            if not _has_prefix(working_tree / relative_path, store_prefixes)
        ]
        for flags in (("--cached", "--others"), ("--others", "--ignored", "--directory"))
    )
    ignored_paths = [
        relative_path for relative_path in ignored_paths if "__pycache__" not in relative_path
    ]
    with (
        _make_sibling_directory(working_tree, "base") as baseline_root,
        _make_sibling_directory(working_tree, "work") as idea_root,
    ):
        _check_out_commit(working_tree, commit, baseline_root)
        _init_repository(working_tree, head_commit, idea_root)
        _copy_paths(working_tree, unignored_paths, idea_root)
        checkouts = {}
        ignored_digests = _compute_ignored_digests(working_tree, ignored_paths)
        file_digests = {
            checkout_root: _compute_file_digests(checkout_root)
            for checkout_root in (baseline_root, idea_root)
        }
        for arm, checkout_root in zip(ARMS, (baseline_root, idea_root), strict=True):
            contents_digest = compute_json_digest(
                file_digests[checkout_root], ignored_digests, str(relative_cwd)
            )
            differing_entries = sorted(
                set(file_digests[idea_root]) - set(file_digests[checkout_root])
            )[:MAX_WATCHED_FILES]
            differing_files = tuple(
                str(working_tree / relative_path)
                for relative_path, _ in differing_entries
                if not (working_tree / relative_path).is_symlink()
            )
            _copy_paths(working_tree, ignored_paths, checkout_root)
            _redirect_symlinks(working_tree, checkout_root)
            (checkout_root / relative_cwd).mkdir(parents=True, exist_ok=True)
            checkouts[arm] = Checkout(
                str(working_tree),
                str(checkout_root),
                str(checkout_root / relative_cwd),
                contents_digest,
                differing_files,
            )
            _redirect_scripts(checkouts[arm])
        status_output = _run_git(
            working_tree, "status", "--porcelain", "-z", "--untracked-files=all", "--no-renames"
        )
        is_dirty = any(
            not _has_prefix(working_tree / line[3:], store_prefixes)
            for line in status_output.split("\0")
            if line
        )
        yield checkouts, Revisions(baseline_commit=commit, idea_commit=head_commit, dirty=is_dirty)


def get_branch_name() -> str:
    with suppress(BadInput):
        return _run_git(Path(), "symbolic-ref", "--short", "HEAD")
    return "HEAD"


def _run_git(directory: Path, *arguments: str, error_message: str = "") -> str:
    """Run git in `directory` and return its stdout. Raise BadInput if it fails.

    GIT_* variables other than GIT_CONFIG* are removed: inside a git hook, those variables would
    make a command in a checkout operate on the user's repository.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if name[:4] != "GIT_" or name.startswith("GIT_CONFIG")
    }
    command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", *arguments]
    try:
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    except OSError as error:
        raise BadInput(f"--git requires the git executable: {error}") from None
    if process.returncode:
        raise BadInput(
            error_message
            or f"git {arguments[0]} failed: {os.fsdecode(process.stderr).strip():.300}"
        )
    return os.fsdecode(process.stdout).removesuffix("\n")


def _list_files(working_tree: Path, *flags: str) -> list[str]:
    return sorted({*filter(None, _run_git(working_tree, "ls-files", "-z", *flags).split("\0"))})


def _get_store_prefixes(store_address: Address) -> list[str]:
    """Return the path prefixes of a local store, whose files do not count as changes."""
    return (
        [str(store_address.file), str(store_address.file.with_name("mlruns"))]
        if store_address.file
        else []
    )


def _has_prefix(path: Path, prefixes: Sequence[str]) -> bool:
    return str(path).startswith(tuple(prefixes))


def _make_sibling_directory(working_tree: Path, role: str) -> AbstractContextManager[Path]:
    """Return a temporary sibling of `working_tree`, so that `../data` resolves identically."""
    parent_directory = (
        working_tree.parent
        if os.access(working_tree.parent, os.W_OK)
        else Path(tempfile.gettempdir())
    )
    return owners.make_temporary_directory(parent_directory, f".stagebench-{role}-")


def _init_repository(working_tree: Path, commit: str, checkout_root: Path) -> None:
    """Initialize a repository in `checkout_root` that shares the objects of `working_tree`.

    Unlike `git worktree`, this function does not modify the user's repository.
    """
    git_directory = working_tree / _run_git(working_tree, "rev-parse", "--git-common-dir")
    object_format = _run_git(working_tree, "rev-parse", "--show-object-format")
    _run_git(checkout_root, "init", "--quiet", "--template=", f"--object-format={object_format}")
    (checkout_root / ".git/objects/info/alternates").write_text(f"{git_directory / 'objects'}\n")
    if (git_directory / "shallow").exists():
        shutil.copy(git_directory / "shallow", checkout_root / ".git")
    _run_git(checkout_root, "config", "lfs.storage", str(git_directory / "lfs"))
    _run_git(checkout_root, "update-ref", "--no-deref", "HEAD", commit)
    _run_git(checkout_root, "read-tree", commit)


def _check_out_commit(working_tree: Path, commit: str, checkout_root: Path) -> None:
    _init_repository(working_tree, commit, checkout_root)
    _run_git(checkout_root, "checkout-index", "--all")
    for line in _list_files(checkout_root, "--stage"):
        index_entry, _, relative_path = line.partition("\t")
        if (
            index_entry.startswith(_SUBMODULE_MODE)
            and (working_tree / relative_path / ".git").exists()
        ):
            _check_out_commit(
                working_tree / relative_path, index_entry.split()[1], checkout_root / relative_path
            )


def _copy_paths(working_tree: Path, relative_paths: Sequence[str], checkout_root: Path) -> None:
    for relative_path in relative_paths:
        source_path, target_path = working_tree / relative_path, checkout_root / relative_path
        target_exists = target_path.is_symlink() or target_path.is_file()
        if target_exists or not os.path.lexists(source_path):
            continue
        target_path.parent.mkdir(parents=True, exist_ok=True)
        has_code = (source_path / ".git").exists() or target_path.exists()
        if not (source_path.is_symlink() or has_code) and _exceeds_copy_limit(source_path):
            target_path.symlink_to(source_path)
        elif source_path.is_dir() and not source_path.is_symlink():
            _copy_paths(
                source_path,
                [
                    child.name
                    for child in source_path.iterdir()
                    if child.name not in _EXCLUDED_NAMES
                ],
                target_path,
            )
            target_path.mkdir(exist_ok=True)
        elif source_path.is_symlink() or source_path.is_file():
            shutil.copy2(source_path, target_path, follow_symlinks=False)


def _redirect_symlinks(working_tree: Path, checkout_root: Path) -> None:
    """Retarget the symlinks under `checkout_root` from `working_tree` to `checkout_root`.

    Otherwise the baseline could read changed files, and a script could write to the working tree.
    """
    for parent_directory, directory_names, file_names in os.walk(checkout_root):
        for symlink_path in filter(
            Path.is_symlink,
            (Path(parent_directory, name) for name in (*directory_names, *file_names)),
        ):
            link_target = Path(os.path.normpath(symlink_path.parent / symlink_path.readlink()))
            if (
                link_target.is_relative_to(working_tree)
                and (new_target := checkout_root / link_target.relative_to(working_tree))
                != symlink_path
            ):
                symlink_path.unlink()
                symlink_path.symlink_to(new_target)


def _redirect_scripts(checkout: Checkout) -> None:
    """Rewrite working tree paths in non-Python scripts, whose file accesses are not traced."""
    script_suffixes = (SOURCE_SUFFIXES | {""}) - {".py", ".pyc"}
    for file in walk_files(Path(checkout.root)):
        is_script = (
            file.suffix.lower() in script_suffixes and file.stat().st_size <= MAX_SCRIPT_BYTES
        )
        if is_script and not file.is_symlink():
            script_text = os.fsdecode(file.read_bytes())
            if (
                "\0" not in script_text
                and (redirected_text := checkout.redirect_paths(script_text)) != script_text
            ):
                file.write_bytes(os.fsencode(redirected_text))


def _exceeds_copy_limit(path: Path) -> bool:
    if not path.is_dir():
        return path.stat().st_size > MAX_COPY_BYTES
    total_bytes = 0
    for parent_directory, _, file_names in os.walk(path):
        total_bytes += sum(
            4096 + Path(parent_directory, file_name).lstat().st_size for file_name in file_names
        )
        if total_bytes > MAX_COPY_BYTES or is_virtual_environment(path):
            return True
    return False


def _compute_file_digests(checkout_root: Path) -> list[tuple[str, str]]:
    """Return the sorted (relative path, digest) pairs of the checkout's files and symlinks."""
    digests = []
    for parent_directory, directory_names, file_names in os.walk(checkout_root):
        directory_names[:] = [name for name in directory_names if name != ".git"]
        for path in (Path(parent_directory, name) for name in (*file_names, *directory_names)):
            relative_path = str(path.relative_to(checkout_root))
            if path.is_symlink():
                digests.append(
                    (
                        relative_path,
                        compute_json_digest(str(path.readlink()), _compute_path_digest(path)),
                    )
                )
            elif path.is_file():
                digests.append((relative_path, compute_file_digest(path)))
    return sorted(digests)


def _compute_ignored_digests(
    working_tree: Path, relative_paths: Sequence[str]
) -> list[tuple[str, str]]:
    """Return the (relative path, digest) pairs of git-ignored paths, which are usually data.

    Dot directories, such as tool caches, are skipped because their contents change frequently.
    """
    paths = (
        working_tree / relative_path
        for relative_path in relative_paths
        if not (Path(relative_path).name[0] == "." and relative_path[-1] == "/")
    )
    return [
        (str(path.relative_to(working_tree)), _compute_path_digest(path))
        for path in paths
        if not is_virtual_environment(path)
    ]


def _compute_path_digest(path: Path) -> str:
    """Return a digest of the file or directory at `path`.

    For a directory larger than MAX_COPY_BYTES, file sizes and mtimes replace the contents.
    """
    if path.is_file():
        return compute_file_digest(path)
    file_stats = [(str(file.relative_to(path)), file.stat()) for file in walk_files(path)]
    if sum(stat.st_size for _, stat in file_stats) > MAX_COPY_BYTES:
        return compute_json_digest(
            [(relative_path, stat.st_size, stat.st_mtime_ns) for relative_path, stat in file_stats]
        )
    return compute_json_digest(
        [
            (relative_path, compute_file_digest(path / relative_path))
            for relative_path, _ in file_stats
        ]
    )
