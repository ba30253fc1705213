"""The commands and variables in the files work with the real programs, under the same host names.

No container engine, kubelet or systemd takes part, so their isolation is not tested.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).resolve().parents[1]
EXAMPLES = DEPLOY.parent / "client/examples"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
TOKEN = "token-of-the-checks"

FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"


def stage(name):
    return DOCKERFILE.partition(f" AS {name}\n")[2].partition("\nFROM ")[0]


def instruction(stage_name, keyword):
    return json.loads(re.search(rf"^{keyword} .*?(\[.*\])$", stage(stage_name), re.M)[1])


def start_server(cluster, name, command, env):
    cluster.wait_for(cluster.start(name, command, env), "listening on")


def train(cluster, command, environments):
    workers = [cluster.start(name, command, env, EXAMPLES) for name, env in environments.items()]
    outputs = [cluster.finish(worker) for worker in workers]
    assert "gradkv distributed" in outputs[0]
    for rank, output in enumerate(outputs):
        assert f"worker {rank} store memory" in output


def test_the_images_have_every_library_that_the_programs_load():
    if 'VERSION_ID="12"' not in Path("/etc/os-release").read_text():
        pytest.skip("the images' package names are Debian 12's")

    def output(*command):
        return subprocess.check_output(command, text=True)

    packages = re.findall(r"\blib[\w+.-]+(?= )", stage("runtime"))
    closure = output("apt-cache", "depends", "--recurse", "--important", "--installed", *packages)
    installed = set(re.findall(r"^[\w+.-]+", closure, re.M))
    extension = output("python", "-c", "import gradkv._core as c; print(c.__file__)").strip()
    for program in (shutil.which("gradkv-server"), shutil.which("gradkv"), extension):
        libraries = re.findall(r"NEEDED +(\S+)", output("objdump", "-p", program))
        assert libraries
        for library in libraries:
            owners = set(re.findall(r"^[\w+.-]+", output("dpkg", "-S", f"*/{library}"), re.M))
            assert owners & installed, f"{program} needs {library}"


def test_compose_trains_the_demo(cluster):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    cluster.add(*services)
    environments = {"server": {}, "worker": {}}
    for name, service in services.items():
        environments[service["build"]["target"]][name] = {
            key: re.sub(r"\$\{GRADKV_TOKEN\b.*\}", TOKEN, value)
            for key, value in service["environment"].items()
        }
    command = instruction("server", "ENTRYPOINT") + instruction("server", "CMD")
    for name, env in environments["server"].items():
        start_server(cluster, name, command, env)
        cluster.run(name, instruction("server", "HEALTHCHECK"), env)
    train(cluster, instruction("worker", "CMD"), environments["worker"])


@pytest.mark.parametrize("with_servers", [False, True])
def test_kubernetes_trains_the_demo(cluster, tmp_path, with_servers):
    def load(name):
        service, workload = yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
        template = workload["spec"]["template"]
        assert service["spec"]["selector"] == template["metadata"]["labels"]
        domain = workload["spec"].get("serviceName") or template["spec"]["subdomain"]
        assert domain == service["metadata"]["name"]
        count = workload["spec"].get("replicas") or workload["spec"]["parallelism"]
        pods = [f"{workload['metadata']['name']}-{index}.{domain}" for index in range(count)]
        cluster.add(*pods)
        return pods, template["spec"]["containers"][0]

    def environment(container, index):
        fields = {
            "metadata.labels['batch.kubernetes.io/controller-uid']": "some-uid",
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        }
        return {
            variable["name"]: mounted(container, variable["value"])
            if "value" in variable
            else fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            for variable in container["env"]
        }

    def mounted(container, text):
        for mount in container["volumeMounts"]:
            if mount["name"] in ("token", "tls"):
                text = text.replace(mount["mountPath"] + "/", f"{tmp_path}/")
        return text

    (tmp_path / "token").write_text(TOKEN + "\n")
    if not with_servers:
        pods, worker = load("job.yaml")
        train(cluster, worker["command"], {p: environment(worker, i) for i, p in enumerate(pods)})
        return
    manual = (DEPLOY.parent / "docs/deploy.md").read_text()
    make_certificate = re.search(r"^openssl req (.*\\\n)*.*", manual, re.M)[0]
    subprocess.run(make_certificate, shell=True, cwd=tmp_path, check=True)
    (servers, server), (workers, worker) = load("servers.yaml"), load("workers.yaml")
    command = instruction("server", "ENTRYPOINT") + [mounted(server, a) for a in server["args"]]
    for index, pod in enumerate(servers):
        start_server(cluster, pod, command, environment(server, index))
        for probe in ("readinessProbe", "livenessProbe"):
            page = "http://{}:{port}{path}".format(pod, **server[probe]["httpGet"])
            assert "gradkv_" in cluster.run(workers[0], [sys.executable, "-c", FETCH, page])
    status = ["gradkv", "status", *(f"{pod}:29600" for pod in servers)]
    cluster.run(servers[0], status, environment(server, 0))
    assert cluster.start(workers[0], status, {"GRADKV_TOKEN": TOKEN}).wait() == 2, "it had no TLS"
    train(cluster, worker["command"], {p: environment(worker, i) for i, p in enumerate(workers)})


def test_the_units_command_serves_with_the_sample_settings(cluster, tmp_path):
    unit = (DEPLOY / "systemd/gradkv-server.service").read_text()
    command = re.search(r"^ExecStart=/usr/local/bin/(.*)", unit, re.M)[1]
    command = command.replace("/etc/gradkv", str(tmp_path)).replace("%d", str(tmp_path))
    (tmp_path / re.search(r"^LoadCredential=(\w+):", unit, re.M)[1]).write_text(TOKEN + "\n")
    sample = (DEPLOY / "systemd/server.toml").read_text()
    # With the settings that are commented out, but for TLS, which needs certificates.
    (tmp_path / "server.toml").write_text(re.sub(r"^# (?!tls)(?=\S+ = )", "", sample, flags=re.M))

    cluster.add("server", "worker")
    start_server(cluster, "server", command.split(), {})
    status = ["gradkv", "status", "--json", "server:29600"]
    answer = json.loads(cluster.run("worker", status, {"GRADKV_TOKEN": TOKEN}))
    assert answer["memory_limit"] == 16 * 2**30
    assert cluster.start("worker", status).wait() == 2, "it served without the token"
