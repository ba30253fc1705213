"""What a worker makes of its list of servers, its names and MXNet's variables."""

import numpy as np
import pytest

import gradkv


def test_spaces_part_servers_as_commas_do(start_server, monkeypatch):
    servers = [start_server(), start_server()]
    listed = f"{servers[0].address}  {servers[1].address}"
    with gradkv.create("dist", servers=listed):
        monkeypatch.setenv("GRADKV_SERVERS", listed)
        with gradkv.create("auto"):
            assert [job["server_index"] for job in servers[1].status()["jobs"]] == [1, 1]


def test_a_bad_list_is_named_by_where_it_came_from(shared_server, monkeypatch):
    monkeypatch.setenv("GRADKV_SERVERS", "node")
    with pytest.raises(gradkv.Error, match='GRADKV_SERVERS has "node"'):
        gradkv.create("auto")
    with pytest.raises(gradkv.Error, match='servers has "other"'):
        gradkv.create("auto", servers="other")
    monkeypatch.setenv("GRADKV_SERVERS", f"{shared_server.address} {shared_server.address}")
    with pytest.raises(gradkv.Error, match="GRADKV_SERVERS has one server twice"):
        gradkv.create("dist")


def test_mxnets_workers_never_train_alone_unawares(shared_server, monkeypatch):
    host, port = shared_server.address.split(":")
    monkeypatch.setenv("DMLC_PS_ROOT_URI", host)
    monkeypatch.setenv("DMLC_PS_ROOT_PORT", port)
    monkeypatch.setenv("DMLC_ROLE", "worker")
    with pytest.raises(gradkv.Error, match="Set DMLC_NUM_WORKER and DMLC_RANK"):
        gradkv.create("dist_sync")
    gradkv.create("local").close()
    gradkv.create("dist_sync", rank=0, world_size=1).close()
    monkeypatch.setenv("DMLC_NUM_WORKER", "2")
    with pytest.raises(gradkv.Error, match=r"no scheduler to assign ranks\. Set DMLC_RANK"):
        gradkv.create("dist_sync")
    monkeypatch.setenv("DMLC_NUM_WORKER", "1")
    gradkv.create("dist_sync").close()


def test_a_lone_surrogate_is_named(shared_server):
    with pytest.raises(gradkv.Error, match="job holds a lone surrogate"):
        gradkv.create("dist", servers=shared_server.address, job="\udcff")
    with (
        gradkv.create("dist", servers=shared_server.address) as kv,
        pytest.raises(gradkv.Error, match="a key holds a lone surrogate"),
    ):
        kv.init("\udcff", np.ones(1))
