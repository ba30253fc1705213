"""Who may connect: loopback, tokens, TLS and mutual TLS."""

import contextlib
import socket
import stat
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from raw_client import Peer, connect

import gradkv
from support.processes import HANG_TIMEOUT_S, refusal, run
from support.servers import GRADKV, SERVER, Server
from support.threads import job_on

TOKEN = "correct-horse"
WIDE = ("--listen", "0.0.0.0:0")
ANY_PORT = ("--listen", "127.0.0.1:0")


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with NAME.crt and NAME.key for two CAs and what they have signed."""
    folder = tmp_path_factory.mktemp("pem")

    def make(name, signer=None, host="127.0.0.1"):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-noenc", "-days", "2"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-subj", f"/CN={name}"]
        command += ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"]
        if signer:
            command += ["-CA", folder / f"{signer}.crt", "-CAkey", folder / f"{signer}.key"]
            command += ["-addext", f"subjectAltName=IP:{host}"]
            command += ["-addext", "basicConstraints=CA:FALSE"]
        done = run(*command)
        assert done.returncode == 0, done.stderr

    make("ca")
    make("server", "ca")
    make("worker", "ca")
    make("elsewhere", "ca", host="127.0.0.9")
    make("other-ca")
    make("stranger", "other-ca")
    return folder


def tls_flags(pem, name="server", mutual=False):
    flags = ["--tls-cert", pem / f"{name}.crt", "--tls-key", pem / f"{name}.key"]
    return [*flags, "--tls-client-ca", pem / "ca.crt"] if mutual else flags


def tls_env(pem, ca="ca", name=None):
    env = {"GRADKV_TLS_CA": pem / f"{ca}.crt"}
    if name:
        env |= {"GRADKV_TLS_CERT": pem / f"{name}.crt", "GRADKV_TLS_KEY": pem / f"{name}.key"}
    return {variable: str(path) for variable, path in env.items()}


def train(server, env):
    """One round, from a worker that has `env`."""
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in env.items():
            patch.setenv(variable, value)
        with job_on(server) as [kv]:
            gradient = np.arange(100_000, dtype="float32")
            kv.init("w", np.zeros_like(gradient))
            kv.push("w", [gradient, gradient])
            np.testing.assert_array_equal(kv.pull("w"), 2 * gradient)


def assert_admitted(server, env):
    train(server, env)
    assert server.status(env)["received_bytes"] >= 400_000


def assert_shut_out(server, env, cause):
    """Both a worker and `gradkv status` get an error, without waiting out their timeout."""
    start = time.monotonic()
    with pytest.raises(gradkv.Error) as caught:
        train(server, env)
    status = refusal(GRADKV, "status", server.address, "--timeout", HANG_TIMEOUT_S, env=env)
    assert time.monotonic() - start < HANG_TIMEOUT_S / 2
    for message in (caught.value.message, status):
        assert server.address in message
        assert cause in message
        assert TOKEN not in message
    return caught.value


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "192.0.2.1:0", "node7:0"])
def test_beyond_loopback_it_needs_a_guard(private_network, address):
    message = refusal(*private_network, SERVER, "--listen", address)
    for phrase in (address, "--token-file", "--tls-client-ca", "--insecure"):
        assert phrase in message


def test_the_guard_holds_for_every_way_to_give_the_address(private_network, tmp_path):
    (tmp_path / "config").write_text("listen = [::]:0\ninsecure = false\n")
    mxnet = {"DMLC_ROLE": "server", "DMLC_PS_ROOT_URI": "::", "DMLC_PS_ROOT_PORT": "0"}
    phrase = "[::]:0 is beyond loopback"
    assert phrase in refusal(*private_network, SERVER, "--config", tmp_path / "config")
    assert phrase in refusal(*private_network, SERVER, env=mxnet)


def test_tls_alone_is_no_guard(private_network, pem):
    message = refusal(*private_network, SERVER, *WIDE, *tls_flags(pem))
    assert "TLS alone authenticates no worker" in message


@pytest.mark.parametrize(
    ("guard", "warning"),
    [
        ("insecure", "anyone who can reach"),
        ("token", "can be read in transit"),
        ("token and TLS", None),
        ("mutual TLS", None),
    ],
)
def test_with_a_guard_it_serves_beyond_loopback(start_server, private_network, pem, guard, warning):
    flags = ["--insecure"] if guard == "insecure" else []
    env = {"GRADKV_TOKEN": TOKEN} if "token" in guard else {}
    if "TLS" in guard:
        flags += tls_flags(pem, mutual="mutual" in guard)
        env |= tls_env(pem, name="worker")
    server = start_server(*WIDE, *flags, env=env, prefix=private_network)
    assert server.address.startswith("0.0.0.0:")
    server.address = server.address.replace("0.0.0.0", "127.0.0.1")
    assert server.status()["jobs"] == []
    warnings = [line for line in server.log().splitlines() if "[warning]" in line]
    assert [warning in line for line in warnings] == ([True] if warning else [])


def test_by_default_loopback_serves_its_own_user_alone(start_server, tmp_path):
    mine, theirs = ({"HOME": str(tmp_path / name)} for name in ("mine", "theirs"))
    first, second = start_server(env=mine), start_server(env=mine)
    token = tmp_path / "mine/.config/gradkv/token"
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    assert list(token.parent.iterdir()) == [token]
    assert_shut_out(first, theirs, "needs a token")
    start_server(env=theirs)
    assert_shut_out(first, theirs, "token is wrong")
    assert_admitted(first, mine)
    assert_admitted(second, theirs | {"GRADKV_TOKEN_FILE": str(token)})
    assert_admitted(start_server("--insecure", env=mine), theirs)

    token.chmod(0o644)
    assert "open to other users" in refusal(SERVER, *ANY_PORT, env=mine)
    assert "GRADKV_TOKEN" in refusal(SERVER, *ANY_PORT, env={"HOME": str(token)})


@pytest.fixture(scope="module")
def token_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("token") / "token"
    path.write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    return path


@pytest.fixture(scope="module")
def token_server(token_file):
    with Server("--token-file", token_file) as server:
        yield server


def test_the_right_token_admits(token_server, token_file):
    assert_admitted(token_server, {"GRADKV_TOKEN": TOKEN})
    assert_admitted(token_server, {"GRADKV_TOKEN_FILE": str(token_file)})
    assert TOKEN not in token_server.log()


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN + "s", TOKEN.upper()])
def test_no_other_token_admits(token_server, token):
    error = assert_shut_out(token_server, {"GRADKV_TOKEN": token} if token else {}, "token")
    assert error.code == "permission_denied"


def test_the_token_does_not_travel(token_server):
    heard = bytearray()

    def forward(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                heard.extend(data)
                target.sendall(data)

    def relay(listener):
        host, port = token_server.address.split(":")
        with listener.accept()[0] as worker, socket.create_connection((host, port)) as server:
            threading.Thread(target=forward, args=(server, worker), daemon=True).start()
            forward(worker, server)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        train(SimpleNamespace(address=address), {"GRADKV_TOKEN": TOKEN})
    assert b"/gradkv.v1.Store/Exchange" in heard, "it has heard the headers"
    assert TOKEN.encode() not in heard


def test_a_proof_holds_for_its_own_stream_alone(token_server):
    with connect(token_server.address) as channel:
        first, replaying, hasty = (Peer(channel, admitted=False) for _ in range(3))
        with first, replaying, hasty:
            first.send(first.proof(TOKEN), {"status": {}})
            assert first.receive("status").status.instance == first.greeting.instance
            replaying.send(first.proof(TOKEN), {"status": {}})
            assert replaying.ending() == ("unauthenticated", "the token is wrong")
            hasty.send({"status": {}})
            assert hasty.ending() == ("unauthenticated", "it needs a token")


def test_the_server_takes_the_token_from_the_environment_too(start_server, token_file):
    for env in ({"GRADKV_TOKEN": TOKEN}, {"GRADKV_TOKEN_FILE": str(token_file)}):
        server = start_server(env=env)
        assert_shut_out(server, {}, "token")
        train(server, {"GRADKV_TOKEN": TOKEN})


@pytest.mark.parametrize("flags", [["--token", TOKEN], [f"--token={TOKEN}"]])
def test_the_token_is_neither_taken_nor_echoed_as_a_flag(flags):
    message = refusal(SERVER, *ANY_PORT, *flags)
    assert "Use --token-file" in message
    assert TOKEN not in message


def test_tls(start_server, pem):
    server = start_server(*tls_flags(pem))
    assert_shut_out(server, {}, "TLS")
    assert_shut_out(server, tls_env(pem, ca="other-ca"), "TLS")
    assert_admitted(server, tls_env(pem))


def test_a_certificate_for_another_host_is_not_trusted(start_server, pem):
    assert_shut_out(start_server(*tls_flags(pem, "elsewhere")), tls_env(pem), "TLS")


def test_a_worker_that_wants_tls_never_goes_without(shared_server, pem):
    assert_shut_out(shared_server, tls_env(pem), "TLS")


def test_mutual_tls(start_server, pem):
    server = start_server(*tls_flags(pem, mutual=True))
    assert_shut_out(server, tls_env(pem), "TLS")
    assert_shut_out(server, tls_env(pem, name="stranger"), "TLS")
    assert_admitted(server, tls_env(pem, name="worker"))


def test_a_token_is_still_needed_with_mutual_tls(start_server, pem):
    server = start_server(*tls_flags(pem, mutual=True), env={"GRADKV_TOKEN": TOKEN})
    assert_shut_out(server, tls_env(pem, name="worker"), "token")
    train(server, tls_env(pem, name="worker") | {"GRADKV_TOKEN": TOKEN})


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({"cert": "server.crt"}, "both --tls-cert and --tls-key"),
        ({"client-ca": "ca.crt"}, "both --tls-cert and --tls-key"),
        ({"cert": "absent.crt", "key": "server.key"}, "No such file"),
        ({"cert": "server.key", "key": "server.crt"}, "no certificate in PEM format"),
        ({"cert": "server.crt", "key": "server.crt"}, "no private key in PEM format"),
        ({"cert": "server.crt", "key": "worker.key"}, "--tls-key"),
        ({"cert": "server.crt", "key": "server.key", "client-ca": "ca.key"}, "--tls-client-ca"),
    ],
)
def test_bad_tls_files_stop_it_from_starting(pem, files, phrase):
    flags = [f"--tls-{kind}={pem / name}" for kind, name in files.items()]
    assert phrase in refusal(SERVER, *ANY_PORT, *flags)


def test_a_key_with_a_passphrase_is_refused_instead_of_prompted_for(pem):
    locked = pem / "locked.key"
    run(
        "openssl",
        "pkey",
        "-in",
        pem / "server.key",
        "-aes128",
        "-passout=pass:word",
        "-out",
        locked,
    )
    flags = ("--tls-cert", pem / "server.crt", "--tls-key", locked)
    assert "passphrase" in refusal(SERVER, *ANY_PORT, *flags)
