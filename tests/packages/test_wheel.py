"""The wheel that `make wheel` left in dist/."""

import re
import zipfile
from pathlib import Path

import pytest
from installation import CLEAN, HERE, Environment, run, serving

import gradkv

# What a manylinux wheel may take from the system.
RUNTIME = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z)\.so")


@pytest.fixture(scope="module")
def server(installed):
    with serving(installed.bin) as address:
        yield address


def test_it_is_small_and_for_manylinux(wheel):
    assert wheel.stat().st_size < 64 << 20
    assert "-manylinux_" in wheel.name


def test_it_has_the_notices_of_what_it_bundles(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if "/licenses/third-party/" in name]
        notices = b"".join(map(archive.read, names)).decode(errors="replace").lower()
    for project in (
        *("abseil", "c-ares", "civetweb", "cli11", "fmt", "grpc", "highway", "nlohmann", "openssl"),
        *("prometheus", "protobuf", "pugixml", "re2", "spdlog", "xxhash", "wenzel jakob"),
    ):
        assert project in notices
    assert "terms and conditions for use, reproduction, and distribution" in notices


def test_it_needs_only_the_systems_runtime(installed):
    binaries = [*installed.site.glob("gradkv.scripts/*"), *installed.site.glob("gradkv/*.so")]
    assert len(binaries) == 3
    listing = run("ldd", *binaries)
    assert "not found" not in listing
    libraries = [Path(path) for path in re.findall(r"=> (\S+)", listing)]
    outside = [path for path in libraries if not path.is_relative_to(installed.folder)]
    assert [path for path in outside if not RUNTIME.match(path.name)] == []


def test_it_trains_and_resumes(installed, server):
    origin = installed.run("python", HERE / "outside/train.py", server)
    assert Path(origin.strip()).is_relative_to(installed.site)
    assert server in installed.run("gradkv", "status", server)


@pytest.mark.parametrize("order", ["gradkv torch grpc", "grpc torch gradkv"])
def test_it_works_beside_torch_and_grpcio(installed, server, order):
    maps = installed.run("python", HERE / "outside/beside.py", server, *order.split())
    pattern = r"/\S*/(?:gradkv/_core|lib(?:grpc|protobuf|spdlog|absl|fmt))\S*"
    mapped = set(re.findall(pattern, maps))
    assert any("libgrpc" in path for path in mapped)
    assert [path for path in mapped if not Path(path).is_relative_to(installed.site)] == []


def test_its_programs_run_from_any_folder_that_python_searches(wheel, tmp_path):
    target = tmp_path / "target"
    Environment(tmp_path / "empty").install("--no-index", "--no-deps", "--target", target, wheel)
    for program in "gradkv", "gradkv-server":
        version = run(target / "bin" / program, "--version", env=CLEAN | {"PYTHONPATH": target})
        assert version == f"{program} {gradkv.__version__}\n"
