"""Import a snapshot of users' source files as isolated modules."""

import ast
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType

from stagebench.records.source_code import Source
from stagebench.user_code import get_module_file, is_user_file

_MAIN_MODULE_PREFIX = "stagebench_user_"


class Sandbox(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """One import of source snapshots. Its modules are visible only in `activate_imports`.

    One worker may run two ideas that each have a module named `utils`, and no training may observe
    the globals set by another.
    """

    _active_sandbox: "Sandbox | None" = None

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._priority_sources = sources[:1]
        self.directories = [source.folder for source in sources]
        self.modules: list[ModuleType] = []
        self._importable_modules: dict[str, ModuleType] = {}
        self._loaded_names: set[str] = set()
        self._modules_by_file: dict[tuple[str | None, str], ModuleType] = {}
        self._sys_path: list[str] | None = None
        self._snapshot_module_names = [
            _to_module_name(file) for source in sources for file in source.files
        ]

    @property
    def module_names(self) -> set[str]:
        return set(self._loaded_names)

    @property
    def imported_names(self) -> set[str]:
        """The top-level names that the snapshots import, excluding their own modules."""
        return {name for source in self._sources for name in _find_external_imports(source)}

    def execute_source(self, source: Source) -> ModuleType:
        """Execute the main file of `source`, under a name that cannot shadow a package."""
        self._priority_sources = [source]
        for module_name in self._loaded_names:
            if not module_name.startswith(_MAIN_MODULE_PREFIX):
                sys.modules.pop(module_name, None)
        module_name = _MAIN_MODULE_PREFIX + source.digest
        module = importlib.util.module_from_spec(
            self._create_spec(module_name, source, f"{source.name}.py")
        )
        sys.modules[module_name] = module
        self.exec_module(module)
        return module

    @contextmanager
    def activate_imports(self) -> Iterator[None]:
        outer_sandbox = Sandbox._active_sandbox
        if outer_sandbox:
            outer_sandbox._uninstall_importer()
        self._install_importer()
        try:
            yield
        finally:
            self._uninstall_importer()
            if outer_sandbox:
                outer_sandbox._install_importer()

    def _install_importer(self) -> None:
        Sandbox._active_sandbox = self
        self._outer_sys_path = list(sys.path)
        sys.path[:] = self._sys_path or [*sys.path, *self.directories]
        sys.meta_path.insert(0, self)
        # `sys.modules` may hold a notebook's module with the same name as a snapshot module.
        conflicting_names = (
            module_name
            for module_name in self._snapshot_module_names
            if is_user_file(get_module_file(sys.modules.get(module_name)))
        )
        self._shadowed_modules = {
            module_name: sys.modules.pop(module_name) for module_name in conflicting_names
        }
        sys.modules.update(self._importable_modules)

    def _uninstall_importer(self) -> None:
        Sandbox._active_sandbox = None
        self._sys_path = list(sys.path)
        sys.path[:] = self._outer_sys_path
        sys.meta_path.remove(self)
        installed_module_names = (
            module_name for module_name in self.module_names if module_name in sys.modules
        )
        self._importable_modules = {
            module_name: sys.modules.pop(module_name) for module_name in installed_module_names
        }
        sys.modules.update(self._shadowed_modules)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        path_stem = fullname.replace(".", "/")
        for source in (*self._priority_sources, *self._sources):
            for relative_path in (f"{path_stem}/__init__.py", f"{path_stem}.py"):
                if relative_path in source.files and relative_path != f"{source.name}.py":
                    return self._create_spec(fullname, source, relative_path)
            if any(relative_path.startswith(f"{path_stem}/") for relative_path in source.files):
                return self._create_spec(fullname, source, f"{path_stem}/__init__.py")
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        """Reuse the module of a file that two snapshots share, to preserve class identity."""
        self._loaded_names.add(spec.name)
        return self._modules_by_file.get((spec.origin, spec.loader_state))

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        if module in self.modules:
            return
        source_text = module.__spec__.loader_state
        file_path = str(module.__file__)
        self._modules_by_file[file_path, source_text] = module
        linecache.cache[file_path] = (
            len(source_text),
            None,
            source_text.splitlines(keepends=True),
            file_path,
        )
        self.modules.append(module)
        exec(_compile_source(source_text, file_path), vars(module))

    def _create_spec(
        self, module_name: str, source: Source, relative_path: str
    ) -> importlib.machinery.ModuleSpec:
        path = Path(source.folder, relative_path)
        search_locations = [str(path.parent)] if path.name == "__init__.py" else None
        spec = importlib.util.spec_from_file_location(
            module_name, path, loader=self, submodule_search_locations=search_locations
        )
        assert spec is not None
        spec.loader_state = source.files.get(relative_path, "")
        return spec


def _to_module_name(relative_path: str) -> str:
    return relative_path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@lru_cache
def _compile_source(source_text: str, file_path: str) -> CodeType:
    return compile(source_text, file_path, "exec", dont_inherit=True)


def _find_external_imports(source: Source) -> set[str]:
    local_names = {
        Path(relative_path).parts[0].removesuffix(".py") for relative_path in source.files
    }
    return {
        module_name
        for source_text in source.files.values()
        for module_name in _parse_imports(source_text)
    } - local_names


@lru_cache
def _parse_imports(source_text: str) -> set[str]:
    module_names = set()
    for node in ast.walk(ast.parse(source_text)):
        if isinstance(node, ast.Import):
            module_names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            module_names.add(node.module)
    return {module_name.partition(".")[0] for module_name in module_names}
