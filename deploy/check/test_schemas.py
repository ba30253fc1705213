"""Each file passes its checker, and fails it once a mistake is put in."""

import shutil
import subprocess
from pathlib import Path

import pytest

DEPLOY = Path(__file__).resolve().parents[1]
UNIT = "systemd/gradkv-server.service"
KUBERNETES = "kubernetes-validate --strict"
# Without the setting it only warns of an unknown key.
VERIFY = "systemd-analyze verify --recursive-errors=no"
EXPOSURE = "systemd-analyze security --offline=true --threshold=15"  # Of 100.

# The file, its checker, some of its text, and a mistake to put in that text's place.
CHECKS = [
    ("Dockerfile", "hadolint", "FROM debian:12-slim AS build", "FROM debian AS build"),
    ("compose.yaml", "check-jsonschema --builtin-schema compose-spec", "cap_drop", "capdrop"),
    ("compose.yaml", "docker compose --file {} config", "server-1: {", "server-2: {"),
    ("kubernetes/servers.yaml", KUBERNETES, "httpGet: {port", "httpget: {port"),
    ("kubernetes/workers.yaml", KUBERNETES, 'value: "2"', "value: 2"),
    ("kubernetes/elastic.yaml", KUBERNETES, 'value: "3"', "value: 3"),
    ("kubernetes/job.yaml", KUBERNETES, 'value: "2"', "value: 2"),
    ("slurm/train.sbatch", "shellcheck", '"$@"', "$@"),
    (UNIT, VERIFY, "ProtectHome", "ProtectHomes"),
    (UNIT, EXPOSURE, "DynamicUser=yes", ""),
]


def check(checker, path, text):
    path.write_text(text)
    words = (checker if "{}" in checker else checker + " {}").split()
    command = [str(path) if word == "{}" else word for word in words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def compose_is_installed():
    return shutil.which("docker") and subprocess.call(["docker", "compose", "version"]) == 0


@pytest.mark.parametrize(
    ("name", "checker", "right", "wrong"),
    CHECKS,
    ids=[f"{name}-{'-'.join(checker.split()[:2])}" for name, checker, *_ in CHECKS],
)
def test_the_file_passes_and_a_mistake_does_not(name, checker, right, wrong, tmp_path, monkeypatch):
    if checker.startswith("docker") and not compose_is_installed():
        pytest.skip("`docker compose` is not installed")
    if checker.startswith("systemd") and not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    monkeypatch.setenv("GRADKV_TOKEN", "any")
    path = tmp_path / Path(name).name
    text = (DEPLOY / name).read_text()
    if name == UNIT:  # systemd wants the program to exist.
        text = text.replace("/usr/local/bin/gradkv-server", shutil.which("gradkv-server"))

    result = check(checker, path, text)
    assert result.returncode == 0, result.stdout + result.stderr
    assert right in text
    assert check(checker, path, text.replace(right, wrong)).returncode != 0
