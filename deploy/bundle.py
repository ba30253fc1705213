"""Makes a wheel self-contained: auditwheel adds the libraries, and this adds their notices.

The notices are those of the Debian or Ubuntu packages that the wheel was built from.
"""

import argparse
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Their headers are compiled in, so auditwheel does not see them.
HEADER_PACKAGES = ("libcli11-dev", "libxxhash-dev", "nlohmann-json3-dev")

# auditwheel's own launcher misses a wheel that was installed with --user or --target.
LAUNCHER = """\
#!python
import importlib.util
import os
import signal
import sys

for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored_by_python, signal.SIG_DFL)
folder = os.path.dirname(importlib.util.find_spec("gradkv").origin)
os.execv(folder + ".scripts/{name}", sys.argv)
"""


def run(module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def bundled_packages(info: Path) -> set[str]:
    bill = info / "sboms/auditwheel.cdx.json"
    libraries = len(list(info.parent.glob("gradkv.libs/*")))
    components = json.loads(bill.read_text())["components"][1:] if bill.exists() else []
    if len(components) < libraries:
        sys.exit("A bundled library belongs to no system package, so its licence is unknown.")
    return {component["name"].partition(":")[0] for component in components}


def add_package_notices(package: str, notices: Path) -> None:
    docs = Path("/usr/share/doc", package)
    if not (docs / "copyright").exists():
        sys.exit(f"{docs}/copyright is missing. Build the wheel on Debian or Ubuntu.")
    (notices / package).mkdir(parents=True)
    for file in (docs / "copyright", *docs.glob("NOTICE*")):
        shutil.copy(file, notices / package)
    # Debian refers to the common licences instead of quoting them.
    for name in re.findall(
        r"/usr/share/common-licenses/([\w.-]*\w)", (docs / "copyright").read_text()
    ):
        text = Path("/usr/share/common-licenses", name)
        if text.exists():
            (notices / "common-licenses").mkdir(exist_ok=True)
            shutil.copy(text, notices / "common-licenses")


def add_nanobind_notices(notices: Path) -> None:
    nanobind = importlib.metadata.distribution("nanobind")
    (notices / "nanobind").mkdir()
    (notices / "nanobind/LICENSE").write_text(nanobind.read_text("licenses/LICENSE"))
    # It includes robin-map, whose licence comes only as a comment.
    header = nanobind.locate_file("nanobind/ext/robin_map/include/tsl/robin_map.h").read_text()
    (notices / "nanobind/LICENSE.robin-map").write_text(header[: header.index("*/")] + "*/\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("output", type=Path, help="a folder")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        run("auditwheel", "repair", "--zip-compression-level=0", "-w", work, options.wheel)
        run("wheel", "unpack", "--dest", work, *work.glob("*.whl"))
        (info,) = work.glob("*/*.dist-info")

        notices = info / "licenses/third-party"
        for package in bundled_packages(info).union(HEADER_PACKAGES):
            add_package_notices(package, notices)
        add_nanobind_notices(notices)
        for script in info.parent.glob("*.data/scripts/*"):
            script.write_text(LAUNCHER.format(name=script.name))

        options.output.mkdir(parents=True, exist_ok=True)
        python = options.wheel.name.split("-")[2]
        for earlier in options.output.glob(f"gradkv-*-{python}-*.whl"):
            earlier.unlink()
        run("wheel", "pack", "--dest-dir", options.output, info.parent)


if __name__ == "__main__":
    main()
