"""Runs clang-tidy on files that are compiled alike as one text, so that it reads headers once.

Files can clash in one text, so those that draw a complaint are checked again alone, and only that
verdict counts. The text is a concatenation because some checks pass over included files.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VERSION = Path(__file__).resolve().parents[1] / "deploy/clang-version.sh"
PROGRAM = "clang-tidy-" + subprocess.check_output([VERSION], text=True).strip()


def flags_by_source(build: Path) -> dict[Path, tuple[str, ...]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command = shlex.split(entry["command"])
        sources = [Path(entry["file"])]
        if sources[0].parent.name == "Unity":
            sources = map(Path, re.findall(r'#include "(.*)"', sources[0].read_text()))
        for source in sources:
            flags[source.resolve()] = tuple(command[1 : command.index("-o")])
    return flags


def borrowed_flags(file: Path, flags: dict[Path, tuple[str, ...]]) -> tuple[str, ...]:
    """The longest in the nearest folder, which have the most include paths."""
    folder = next(up for up in file.parents if any(s.is_relative_to(up) for s in flags))
    return max((flags[source] for source in flags if source.is_relative_to(folder)), key=len)


def tidy(file: Path, flags: tuple[str, ...]) -> str:
    """Returns the complaints."""
    command = [PROGRAM, "--quiet", "--config-file=.clang-tidy", file, "--", *flags]
    command.append("-Wno-unknown-warning-option")  # The flags are GCC's.
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{done.stdout}{done.stderr}{file} failed.\n" if done.returncode else ""


def tidy_together(files: list[Path], flags: tuple[str, ...], text: Path) -> str:
    if len(files) == 1:
        return tidy(files[0], flags)
    parts = [file.read_text() for file in files]
    text.write_text("".join(parts))
    complaints = tidy(text, (*flags, f"-iquote{files[0].parent}"))
    if not complaints:
        return ""

    owners = [
        file for file, part in zip(files, parts, strict=True) for _ in range(part.count("\n"))
    ]
    places = re.findall(r"^(.*):(\d+):\d+: error:", complaints, re.MULTILINE)
    blamed = {owners[int(line) - 1] for name, line in places if name == str(text)}
    if not blamed:  # A header is at fault, or clang-tidy is.
        return "".join(tidy(file, flags) for file in files)
    # An error stops some checks, so the others have not passed yet.
    others = [file for file in files if file not in blamed]
    complaints = tidy_together(others, flags, text) if others else ""
    return complaints + "".join(tidy(file, flags) for file in sorted(blamed))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()

    flags = flags_by_source(options.build)
    groups = defaultdict(list)
    for file in map(Path.resolve, options.files):
        if file not in flags:  # Such as no_cuda.cc in a build with CUDA.
            groups[file, borrowed_flags(file, flags)].append(file)
        elif "HWY_TARGET_INCLUDE" in file.read_text():  # It includes itself.
            groups[file, flags[file]].append(file)
        else:
            groups[file.parent, flags[file]].append(file)

    texts = options.build.resolve() / "tidy"
    texts.mkdir(exist_ok=True)
    failed = False
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [
            pool.submit(tidy_together, files, shared_flags, texts / f"{number}.cc")
            for number, ((_, shared_flags), files) in enumerate(groups.items())
        ]
        for run in runs:
            print(run.result(), end="", flush=True)
            failed |= bool(run.result())
    print(f"clang-tidy checked {len(options.files)} files.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
