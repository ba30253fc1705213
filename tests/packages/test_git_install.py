"""`pip install` of the last commit, into an empty environment, and without CUDA."""

from pathlib import Path

import pytest
from installation import HERE, ROOT, Environment, build_setting, serving


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
@pytest.mark.timeout(3600)  # Without ccache it compiles everything.
def test_pip_installs_from_a_git_url(tmp_path):
    # With the checkout's settings and relative paths, ccache has most of the objects.
    defaults = {
        "GRADKV_WERROR": "OFF",
        "CMAKE_UNITY_BUILD": "OFF",
        "CMAKE_UNITY_BUILD_BATCH_SIZE": 0,
    }
    settings = {name: build_setting(name, default) for name, default in defaults.items()}
    settings["GRADKV_WITH_CUDA"] = "OFF"
    environment = Environment(tmp_path / "environment")
    environment.install(
        "-Cbuild-dir=build/cmake",
        *(f"-Ccmake.define.{name}={value}" for name, value in settings.items()),
        f"git+{ROOT.as_uri()}",
        TMPDIR=str(tmp_path),
        CCACHE_BASEDIR=str(tmp_path),
        CMAKE_BUILD_PARALLEL_LEVEL="2",
    )

    with serving(environment.bin) as server:
        origin = environment.run("python", HERE / "outside/train.py", server)
        assert Path(origin.strip()).is_relative_to(environment.site)
        assert server in environment.run("gradkv", "status", server)
