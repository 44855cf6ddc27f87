"""Distinguish user code from stagebench, libraries and Python, and locate errors in it."""

import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).parent
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_user_file(file_path: str) -> bool:
    """Return whether `file_path` is outside the standard library, packages and stagebench."""
    path_parts = file_path.split(os.sep)  # noqa: PTH206 (pathlib is slow for a thousand modules)
    if file_path.startswith(f"{PACKAGE}{os.sep}"):
        return path_parts[-2] == "bundled_ideas"
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path_parts)
    return (
        file_path.startswith(os.sep)
        and not is_installed
        and not file_path.startswith(_STANDARD_LIBRARY)
    )


def get_module_file(module: object) -> str:
    """Return `module.__file__` or "", without triggering a lazy module's `__getattr__`."""
    return getattr(module, "__dict__", {}).get("__file__") or ""


def get_user_modules() -> dict[str, ModuleType]:
    """Return the user's modules that this process has imported, other than its main script."""
    return {
        module_name: module
        for module_name, module in list(sys.modules.items())
        if module_name != "__main__" and is_user_file(get_module_file(module))
    }


def describe_error(error: BaseException) -> str:
    """Format `error` with the innermost user frame and the library frame that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    user_indices = [index for index, frame in enumerate(frames) if is_user_file(frame.filename)]
    message = f"{type(error).__name__}: {error}"
    if user_indices:
        frame = frames[user_indices[-1]]
        message = f"{frame.filename}, line {frame.lineno}: {message}\n    {frame.line}"
    inner_frames = frames[user_indices[-1] + 1 :] if user_indices else frames
    return message + _describe_library_frame(inner_frames)


def _describe_library_frame(frames: list[traceback.FrameSummary]) -> str:
    """Format the innermost library frame in `frames`, preferring frames outside torch."""
    installed_frames = [
        (frame.filename.rpartition(f"-packages{os.sep}")[2], frame)
        for frame in frames
        if f"-packages{os.sep}" in frame.filename and not frame.filename.startswith(f"{PACKAGE}")
    ]
    non_torch_frames = [
        path_and_frame
        for path_and_frame in installed_frames
        if not path_and_frame[0].startswith(f"torch{os.sep}")
    ]
    if not installed_frames:
        return ""
    relative_path, frame = (non_torch_frames or installed_frames)[-1]
    return f"\n    raised in {relative_path}, line {frame.lineno}, in {frame.name}"
