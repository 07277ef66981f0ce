"""What can be checked of deploy/ without a cluster: schemas, and that its commands are ours."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib

import kubernetes_validate
import pytest
import yaml

from serving.api.app import GatewayConfig
from serving.metrics import LATENCIES, PREFIX, SERIES
from tests.models import ROOT

DEPLOY = ROOT / "deploy"
KUSTOMIZATION = yaml.safe_load((DEPLOY / "gke" / "kustomization.yaml").read_text())
OBJECTS = [
    o
    for name in KUSTOMIZATION["resources"]
    for o in yaml.safe_load_all((DEPLOY / "gke" / name).read_text())
]
GROUPS = {o["metadata"]["name"]: o["spec"] for o in OBJECTS if o["kind"] == "LeaderWorkerSet"}
WORKERS = {name: spec["leaderWorkerTemplate"]["workerTemplate"] for name, spec in GROUPS.items()}
GATEWAY = next(o["spec"]["template"] for o in OBJECTS if o["kind"] == "Deployment")
FAKE_GCLOUD = f"""#!{sys.executable}
import json, os, sys
with open(os.environ["CALLS"], "a") as calls:
    calls.write(json.dumps({{"arguments": sys.argv[1:], "input": sys.stdin.read()}}) + "\\n")
if os.environ.get("FAILING", "no such flag") in sys.argv[-3]:
    sys.exit("the host is down")
if "describe" in sys.argv:
    print("prefill.a prefill.b" if "glm-prefill" in sys.argv else "decode.a decode.b")
"""


def container(pod):
    return pod["spec"]["containers"][0]


def flag(arguments, name):
    return [
        argument.partition("=")[2] for argument in arguments if argument.startswith(f"--{name}=")
    ]


def run(*command, **options):
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def script_calls(folder, *arguments, **variables):
    """What tpu_vm.sh would ask of gcloud."""
    (folder / "gcloud").write_text(FAKE_GCLOUD)
    (folder / "gcloud").chmod(0o755)
    settings = {
        "ZONE": "z",
        "IMAGE": "registry/image",
        "MODEL_PATH": "/a model",
        "CALLS": str(folder / "calls"),
    }
    keys = {
        "GLM_JAX_API_KEY": "secret-1",
        "GLM_JAX_WORKER_API_KEY": "secret-2",
        "GLM_JAX_ADMIN_API_KEY": "secret-3",
    }
    path = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    run(DEPLOY / "tpu_vm.sh", *arguments, env=settings | keys | path | variables)
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


@pytest.fixture(scope="module")
def gcloud_calls(tmp_path_factory):
    return script_calls(tmp_path_factory.mktemp("gcloud"), "start", "--context_length=4096")


def after(arguments, word):
    return arguments[arguments.index(word) + 1]


def remote_commands(calls):
    """(slice, host, shell command) of each call over SSH."""
    for arguments in (call["arguments"] for call in calls if "ssh" in call["arguments"]):
        yield after(arguments, "ssh"), after(arguments, "--worker"), after(arguments, "--command")


def commands_of(calls):
    """(slice, host, the container's arguments) of each container that is started."""
    for slice_, host, command in remote_commands(calls):
        if "docker run" in command:
            yield slice_, host, shlex.split(command.rpartition(" registry/image ")[2])


def test_the_manifests_match_kubernetes_schemas():
    """No package has LeaderWorkerSet's own schema, so of those objects only the pods are checked."""
    pods = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": n}, "template": t}
        for n, t in WORKERS.items()
    ]
    for manifest in [*pods, *(o for o in OBJECTS if o["kind"] != "LeaderWorkerSet")]:
        assert kubernetes_validate.validate(manifest, "1.34", strict=True)
    assert {*KUSTOMIZATION["resources"], "kustomization.yaml"} == {
        path.name for path in (DEPLOY / "gke").iterdir()
    }


def test_the_gateway_and_the_probes_name_each_leaders_port():
    for name, pod in WORKERS.items():
        (port,) = flag(container(pod)["args"], "port")
        role = name.removeprefix("glm-")
        leaders = [
            f"http://{name}-{group}.{name}:{port}" for group in range(GROUPS[name]["replicas"])
        ]
        assert flag(container(GATEWAY)["args"], role) == leaders
        assert container(pod)["args"][0] == f"serving.{role}"
        assert f":{port}/health" in container(pod)["livenessProbe"]["exec"]["command"][-1]


def test_every_variable_in_an_argument_is_defined():
    settings = {
        literal.partition("=")[0] for literal in KUSTOMIZATION["configMapGenerator"][0]["literals"]
    }
    for each in map(container, [GATEWAY, *WORKERS.values()]):
        used = set(re.findall(r"\$\((\w+)\)", " ".join(each["args"])))
        assert used and used <= settings | {variable["name"] for variable in each["env"]}
    assert KUSTOMIZATION["generatorOptions"][
        "disableNameSuffixHash"
    ]  # Or the workers would name no ConfigMap.


def test_only_workers_reach_the_ports_that_take_no_key():
    (policy,) = (o["spec"] for o in OBJECTS if o["kind"] == "NetworkPolicy")

    def selects(selector, labels):
        return selector["matchLabels"].items() <= labels.items()

    def open_ports(labels):
        rules = [
            r
            for r in policy["ingress"]
            if any(selects(peer["podSelector"], labels) for peer in r["from"])
        ]
        return {entry["port"] for rule in rules for entry in rule.get("ports", [{"port": "all"}])}

    for pod in WORKERS.values():
        assert selects(policy["podSelector"], pod["metadata"]["labels"]) and not pod["spec"].get(
            "hostNetwork"
        )
        assert open_ports(pod["metadata"]["labels"]) == {"all"}
    http_ports = {int(flag(container(pod)["args"], "port")[0]) for pod in WORKERS.values()}
    assert open_ports(GATEWAY["metadata"]["labels"]) == http_ports
    assert not open_ports(
        {"app.kubernetes.io/name": "other", "app.kubernetes.io/component": "worker"}
    )


def test_every_pod_has_time_to_drain():
    for pod in (GATEWAY, *WORKERS.values()):
        assert pod["spec"]["terminationGracePeriodSeconds"] > GatewayConfig.drain_timeout + 5


def test_the_dashboard_shows_every_series_and_no_other():
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel.get("targets", []))
    assert set(re.findall(rf"{PREFIX}(\w+)", queries)) == {
        *SERIES,
        *(f"{name}_bucket" for name in LATENCIES),
    }
    assert len({panel["id"] for panel in panels}) == len(panels)


def test_the_image_has_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"][
        "targets"
    ]["wheel"]
    assert (
        re.findall(r"^COPY (\w+) \1$", (DEPLOY / "Dockerfile").read_text(), re.M)
        == packages["packages"]
    )


def test_the_script_starts_every_host_with_its_rank_and_then_the_gateway(gcloud_calls):
    *workers, gateway = commands_of(gcloud_calls)
    hosts = [
        (role, rank, f"{role}.{name}")
        for role in ("decode", "prefill")
        for rank, name in ("0a", "1b")
    ]
    for (role, rank, address), (slice_, host, words) in zip(hosts, sorted(workers), strict=True):
        assert (slice_, host, words[0]) == (f"glm-{role}", rank, f"serving.{role}")
        given = [
            flag(words, n)
            for n in ("nnodes", "node_rank", "dist_init_addr", "transfer_host", "model_path")
        ]
        assert given == [["2"], [rank], [f"{role}.a:8482"], [address], ["/a model"]]
    assert flag(gateway[2], "prefill") + flag(gateway[2], "decode") == [
        "http://prefill.a:30001",
        "http://decode.a:30002",
    ]
    assert not any("secret" in str(call["arguments"]) for call in gcloud_calls)
    assert (
        "GLM_JAX_WORKER_API_KEY=secret-2\nGLM_JAX_ADMIN_API_KEY=secret-3\n"
        in gcloud_calls[-1]["input"]
    )


def test_the_script_pulls_and_drains_everywhere_before_it_starts_any_host(gcloud_calls):
    commands = list(remote_commands(gcloud_calls))
    first_start = next(i for i, (*_, command) in enumerate(commands) if "docker run" in command)
    for step in ("docker pull", "docker stop"):
        done = {
            (slice_, host) for slice_, host, command in commands[:first_start] if step in command
        }
        assert done >= {("glm-prefill", "all"), ("glm-decode", "all")}
        assert not any(step in command for *_, command in commands[first_start:])


def test_the_script_fails_if_one_host_does_not_start(tmp_path):
    with pytest.raises(AssertionError, match="the host is down"):
        script_calls(tmp_path, "start", FAILING="--node_rank=0")


def test_the_two_slices_may_differ_in_size(tmp_path):
    sizes = {"ACCELERATOR_TYPE": "v6e-64", "DECODE_ACCELERATOR_TYPE": "v6e-128"}
    calls = [
        call["arguments"]
        for call in script_calls(tmp_path, "create", CLIENT_RANGES="10.0.0.0/8", **sizes)
    ]
    created = {
        after(call, "create"): after(call, "--accelerator-type")
        for call in calls
        if "tpu-vm" in call
    }
    assert created == {"glm-prefill": "v6e-64", "glm-decode": "v6e-128"}


def test_the_documented_node_pools_say_where_their_chips_come_from():
    page = (ROOT / "docs" / "deployment.md").read_text().replace("\\\n", "")
    (command,) = re.findall(r"gcloud container node-pools create.*", page)
    assert after(shlex.split(command), "--reservation-affinity") == "specific"
    assert "--reservation" in shlex.split(command)
    assert "1.34.0-gke.2201000" in page


@pytest.mark.slow
def test_our_commands_accept_every_flag_that_is_passed_to_them(gcloud_calls):
    commands = [words for _, host, words in commands_of(gcloud_calls) if host == "0"]
    for arguments in [*commands, *(container(pod)["args"] for pod in (GATEWAY, *WORKERS.values()))]:
        run(sys.executable, "-m", *arguments, "--only_check_args")
