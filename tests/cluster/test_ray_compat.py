"""Each of these fails when a release of Ray changes a private name that we use. None of them starts Ray."""

import ast
import inspect
import os
import runpy
import traceback
from pathlib import Path
from unittest.mock import Mock

import pytest
from ray._private import node, ray_constants, services, worker
from ray.exceptions import RayTaskError

from stapes import StartupError
from stapes.cluster.connection import private_ray
from stapes.cluster.ray_compat import log_folder, stapes_error_in


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def functions_that_mention(text, module):
    source = inspect.getsource(module)
    lines = source.splitlines()
    return {
        function.name
        for function in ast.walk(ast.parse(source))
        if isinstance(function, ast.FunctionDef)
        and any(text in line for line in lines[function.lineno : function.end_lineno])
    }


def test_the_overridden_method_is_the_only_way_to_the_api_server():
    assert functions_that_mention('"dashboard.py"', services) == {"start_api_server"}
    assert functions_that_mention("services.start_api_server(", node) == {"start_api_server"}
    assert functions_that_mention("self.start_api_server(", node) == {"start_head_processes"}
    assert functions_that_mention("start_api_server(", worker) == set()


def test_only_the_api_server_and_the_azure_launcher_ask_where_they_are_running():
    root = Path(node.__file__).parents[1]
    names = (b"get_cloud_from_metadata_requests", b"get_cluster_config_to_report")
    sources = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.py")}
    assert {path for path, source in sources.items() if any(name in source for name in names)} == {
        "_common/usage/usage_lib.py",
        "autoscaler/_private/_azure/node_provider.py",
        "dashboard/modules/usage_stats/usage_stats_head.py",
    }


def test_a_private_ray_takes_loopback_for_its_address(monkeypatch):
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "another interface")
    monkeypatch.setattr(services, "get_localhost_ip", lambda: "loopback")
    with private_ray():
        is_enabled = runpy.run_path(ray_constants.__file__)["ENABLE_RAY_CLUSTER"]  # as on a first import
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", is_enabled)
    assert services.get_node_ip_address() == "loopback"


def test_a_private_ray_does_not_start_the_api_server(monkeypatch):
    monkeypatch.setattr(services, "start_api_server", lambda *_, **__: pytest.fail("it was started"))
    original, head = node.Node.start_api_server, Mock()
    with private_ray():
        assert node.Node.start_api_server is not original
        node.Node.start_api_server(head, include_dashboard=False, raise_on_failure=False)
    assert head.mock_calls == []
    assert node.Node.start_api_server is original


def test_nothing_is_started_if_the_override_has_no_method_to_replace(monkeypatch):
    monkeypatch.delattr(node.Node, "start_api_server")
    with pytest.raises(AttributeError, match="start_api_server"), private_ray():
        pytest.fail("Ray would have been started without the override")


def test_the_context_names_the_session_folder(monkeypatch):
    monkeypatch.setattr(worker, "get_dashboard_url", lambda: None)
    address_info = node.Node.address_info.fget(Mock(_session_dir="/session"))
    assert log_folder(worker.RayContext(address_info)) == "/session/logs"


@pytest.mark.parametrize(("error", "message"), [(StartupError("no room"), "no room"), (OSError("no"), None)])
def test_our_error_is_found_in_rays_report(error, message):
    try:
        raise error
    except Exception:
        # Without an address, Ray would look for one by opening a socket.
        report = RayTaskError("start", traceback.format_exc(), error, "worker", 1, "127.0.0.1")
    assert stapes_error_in(str(report)) == message
