"""Install the wheel with other versions of its dependencies, and run a study and some tests.

python benchmarks/versions.py [ENVIRONMENT…]

Most environments download torch, which takes several gigabytes of disk space.
"""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from timing import print_header, print_row

ROOT = Path(__file__).absolute().parents[1]
ENVIRONMENTS = {
    "oldest": "torch==2.9.0 pandas==2.2.3 llvmlite==0.44.0",
    "oldest llvmlite": "torch==2.13.0 llvmlite==0.45.0",
    "a researcher's": "torch==2.14.1 torchvision numba pandas==2.3.*",
    "newest": "torch pandas llvmlite",
}
REPORTED_PACKAGES = ("torch", "torchvision", "numba", "llvmlite", "pandas")
TEST_PATHS = ("tests/tables", "tests/backends/torch/test_loop.py")
JIT_TEST_PATHS = (
    "tests/backends/torch/test_compiler.py",
    "tests/backends/torch/test_reference.py",
)


def check_environment(environment_name: str, directory: Path) -> None:
    def run_module(*arguments: str | Path) -> str:
        command = [directory / "env/bin/python", "-m", *arguments]
        return subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, text=True).stdout

    def get_package_versions() -> dict[str, str]:
        packages = json.loads(run_module("pip", "list", "--format=json"))
        return {
            package["name"]: package["version"]
            for package in packages
            if package["name"] in REPORTED_PACKAGES
        }

    venv.create(directory / "env", with_pip=True)
    run_module("pip", "install", "--no-compile", *ENVIRONMENTS[environment_name].split())
    initial_versions = get_package_versions()
    run_module("pip", "install", "--no-compile", ROOT, "pytest", "hypothesis")
    report = json.loads(run_module("stagebench", "run", "realnvp", "--preset=quick", "--json"))
    engine = report["bench_report"]["engine"]["idea"]
    test_paths = TEST_PATHS + JIT_TEST_PATHS if engine["path"] == "compiled" else TEST_PATHS
    pytest_output = run_module(
        "pytest", "-q", "-p", "no:cacheprovider", *(ROOT / test_path for test_path in test_paths)
    )
    print(pytest_output, file=sys.stderr)
    print_row(
        environment_name,
        ", ".join(f"{package} {version}" for package, version in initial_versions.items()),
        "none"
        if initial_versions.items() <= get_package_versions().items()
        else get_package_versions(),
        engine["path"],
        pytest_output.splitlines()[-1],
    )


def main(*environment_names: str) -> None:
    print_header("Environment", "Preinstalled", "Changed by installing", "Path", "Tests")
    for environment_name in environment_names or ENVIRONMENTS:
        with tempfile.TemporaryDirectory() as directory:
            check_environment(environment_name, Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
