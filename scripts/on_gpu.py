"""Runs lowtide's checks, tests and benchmarks on a machine with a GPU, no network and no Rust.

Beforehand, where there is a network:   make wheel && python scripts/on_gpu.py prepare
Then, in a copy of the repository:      python scripts/on_gpu.py [PART ...]

The wheel in dist/ is unpacked into a temporary folder, so nothing is installed. Each part ends
within ten minutes, and adds to one results file. docs/check.md has more.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
FORMAT = 1
DEPENDENCIES = ("pytest", "hypothesis", "numpy")
# After an interrupt, pytest needs a moment to say what has failed so far.
GRACE_SECONDS = 20


@dataclass
class Part:
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    prints_json: bool = False


def parts_for(device: str, is_tiny: bool) -> dict[str, Part]:
    check = ["-m", "lowtide", "check", "--json", "--device", device]
    parts = {"check": Part(check, prints_json=True)}
    pytest = ["-m", "pytest", "-q", "-ra", "--tb=short", "-p", "no:cacheprovider", "--core"]
    # Compiling takes as long as all the other tests.
    halves = {
        "core": ["tests", "--ignore", "tests/test_compiled.py"],
        "compiled": ["tests/test_compiled.py"],
    }
    for half, files in halves.items():
        for mode, flag in (("deterministic", "1"), ("default", "0")):
            variables = {"LOWTIDE_TEST_DEVICE": device, "LOWTIDE_TEST_DETERMINISTIC": flag}
            parts[f"{half}-{mode}"] = Part([*pytest, *files], variables)
    for model in ("bert", "llama"):
        arguments = ["benchmarks/device.py", model, "--json", "--device", device]
        parts[model] = Part(arguments + ["--tiny"] * is_tiny, prints_json=True)
    return parts


def refuse(cause: str, remedy: str) -> NoReturn:
    print(f"on_gpu.py: {cause}\nhelp: {remedy}", file=sys.stderr)
    sys.exit(2)


def find_wheel(dist: Path) -> Path:
    wheels = sorted(dist.glob("lowtide-*.whl"))
    if len(wheels) != 1:
        refuse(f"{dist} has {len(wheels)} wheels of lowtide, not one", "run `make wheel`")
    return wheels[0]


def prepare(dist: Path, python_version: str) -> int:
    """Downloads what the tests import, for the other machine's Python and the wheel's platform."""
    tag = find_wheel(dist).stem.rpartition("-")[2].split(".")[0]
    platforms = [tag]
    if "linux" in tag:
        machine = "aarch64" if tag.endswith("aarch64") else "x86_64"
        platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(17, 29)]
    folder = dist / "dependencies"
    for stale in folder.glob("*.whl"):
        stale.unlink()
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", *(f"--platform={it}" for it in platforms)]
    if subprocess.run([*command, f"--dest={folder}", *DEPENDENCIES], check=False).returncode:
        refuse("pip could not download the tests' dependencies", "run this where pip has a network")
    print(f"The tests' dependencies for Python {python_version} are in {folder}.")
    return 0


def is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def is_wanted(wheel: Path) -> bool:
    """A compiled wheel may be for another Python. NumPy stays the one that PyTorch has there."""
    name, *_, abi, _ = wheel.stem.split("-")
    suits = abi in ("none", "abi3", f"cp{sys.version_info.major}{sys.version_info.minor}")
    return suits and not (name == "numpy" and is_installed(name))


def unpack(dist: Path, site: Path) -> None:
    dependencies = filter(is_wanted, (dist / "dependencies").glob("*.whl"))
    for wheel in (find_wheel(dist), *dependencies):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


def echo(stream: IO[str], seen: list[str]) -> None:
    for line in stream:
        seen.append(line)
        print(line, end="", flush=True)


def stop(process: subprocess.Popen[str]) -> None:
    """Ends the part, and the compilers that it started."""
    with contextlib.suppress(ProcessLookupError):
        try:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_part(part: Part, site: Path, seconds: float) -> dict[str, Any]:
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    # The machine's own pytest plugins may not suit the pytest that was brought along.
    variables = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    started, seen, timed_out = time.monotonic(), list[str](), False
    with tempfile.TemporaryFile("w+") as document:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=os.environ | variables | part.variables,
            stdout=document if part.prints_json else subprocess.PIPE,
            stderr=subprocess.PIPE if part.prints_json else subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        reader = threading.Thread(target=echo, args=(process.stdout or process.stderr, seen))
        reader.start()
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            timed_out = True
        finally:
            stop(process)
            reader.join()
        document.seek(0)
        data = None
        # A part that died has printed none.
        with contextlib.suppress(ValueError):
            data = json.load(document)
    return {
        "passed": process.returncode == 0 and not timed_out,
        "status": process.returncode,
        "timed_out": timed_out,
        "seconds": round(time.monotonic() - started, 1),
        "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "arguments": part.arguments,
        "variables": part.variables,
        "data": data,
        "output": "".join(seen),
    }


def read_results(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"format": FORMAT, "parts": {}}
    with contextlib.suppress(OSError, ValueError):
        results = json.loads(path.read_text())
        if isinstance(results, dict) and results.get("format") == FORMAT and "parts" in results:
            return results
    refuse(f"{path} is not a results file of this script", "name another with --results")


def write_results(path: Path, results: dict[str, Any]) -> None:
    """A run that is killed never leaves half a file."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(json.dumps(results, indent=1) + "\n")
        partial.replace(path)
    except OSError as error:
        refuse(f"cannot write {path}: {error.strerror}", "name another file with --results")


def run(parts: dict[str, Part], dist: Path, path: Path, seconds: float) -> int:
    wheel, results = find_wheel(dist), read_results(path)
    write_results(path, results)
    with tempfile.TemporaryDirectory(prefix="lowtide-site-") as folder:
        unpack(dist, site := Path(folder))
        absent = [it for it in DEPENDENCIES if not (is_installed(it) or (site / it).exists())]
        if absent and any("pytest" in part.arguments for part in parts.values()):
            refuse(
                f"the tests need {', '.join(absent)}",
                "where there is a network, run `python scripts/on_gpu.py prepare --python-version "
                f"{sys.version_info.major}.{sys.version_info.minor}`, and bring dist/ along",
            )
        for name, part in parts.items():
            print(f"== {name}", flush=True)
            results["parts"][name] = {"wheel": wheel.name, **run_part(part, site, seconds)}
            write_results(path, results)
    print(f"\n{path} holds:")
    for name, it in results["parts"].items():
        outcome = "passed" if it["passed"] else "TIMED OUT" if it["timed_out"] else "FAILED"
        print(f"  {name:24}{outcome:10}{it['seconds']:6.0f} s")
    return int(not all(results["parts"][name]["passed"] for name in parts))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ", ".join(parts_for("cuda", is_tiny=False))
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"prepare, or any of {names} (default: all those)")
    add("--device", default="cuda", choices=("cuda", "mps", "cpu"), help="default: cuda")
    add("--dist", type=Path, default=ROOT / "dist", help="the folder with the wheel")
    add("--results", type=Path, help="the file to add to (default: results.json beside the wheel)")
    add("--seconds", type=float, default=540, help="when to interrupt a part (default: 540)")
    add("--tiny", action="store_true", help="benchmark small models, to rehearse")
    add("--python-version", default="3.12", help="for prepare: the other machine's (default: 3.12)")
    options = parser.parse_args()
    if options.parts == ["prepare"]:
        return prepare(options.dist, options.python_version)
    parts = parts_for(options.device, options.tiny)
    if unknown := [name for name in options.parts if name not in parts]:
        refuse(f"there is no part called {unknown[0]!r}", f"run prepare alone, or any of {names}")
    chosen = {name: parts[name] for name in options.parts or parts}
    results = options.results or options.dist / "results.json"
    return run(chosen, options.dist, results, options.seconds)


if __name__ == "__main__":
    # Each part has a session of its own, so only this process can end it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
