"""`cmake --install`, then `find_package(gradkv)`."""

import shutil

import pytest
from installation import BUILD, HERE, ROOT, run, serving


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has been moved since it was installed."""
    folder = tmp_path_factory.mktemp("cmake")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_it_has_only_the_public_headers(prefix):
    public = {f"include/gradkv/{path.name}" for path in ROOT.glob("*/include/gradkv/*.h")}
    assert "include/gradkv/store.h" in public
    assert {str(path.relative_to(prefix)) for path in prefix.rglob("*.h")} == public


def test_it_names_no_folder_of_the_build(prefix):
    text = "".join(path.read_text() for path in prefix.rglob("*.cmake"))
    assert "gradkv::gradkv" in text
    assert str(ROOT) not in text
    assert str(prefix.parent) not in text


def test_another_project_builds_and_runs(prefix, tmp_path):
    shutil.copy(HERE / "outside/CMakeLists.txt", tmp_path)
    example = (ROOT / "client/examples/linear_regression.cc").read_text()
    assert '"local"' in example
    (tmp_path / "main.cc").write_text(example.replace('"local"', '"distributed"'))
    headers = (f"#include <gradkv/{path.name}>\n" for path in prefix.rglob("*.h"))
    (tmp_path / "headers.cc").write_text("".join(headers))

    build = tmp_path / "build"
    run("cmake", "-GNinja", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    with serving(prefix / "bin") as server:
        assert run(build / "outside", env={"GRADKV_SERVERS": server}) == "y = 2x + 1\n"
        assert server in run(prefix / "bin/gradkv", "status", server)
