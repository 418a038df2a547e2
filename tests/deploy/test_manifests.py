"""The container, Compose and Kubernetes files, as their own tools read them."""

import json
import os
import re
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from deploy.kit import DASHBOARD, DEPLOY, ROOT, RULES, needs, run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
COMPOSE = "docker-compose", "--file", DEPLOY / "compose.yaml", "--env-file", os.devnull, "config", "--format=json"
SETTINGS = {"MODEL": "my models/$llama --x", "GRAFANA_PASSWORD": "a: b #c"}


def compose(**settings):
    return json.loads(run(*COMPOSE, env={"PATH": os.environ["PATH"], **settings}).replace("$$", "$"))["services"]


def kustomize(folder):
    resources = yaml.safe_load_all(run("kustomize", "build", DEPLOY / folder))
    return {(resource["kind"], resource["metadata"]["name"]): resource for resource in resources}


def deployment(folder):
    (resource,) = (resource for (kind, _), resource in kustomize(folder).items() if kind == "Deployment")
    return resource


def test_the_image_holds_a_supported_vllm_and_all_of_the_source():
    (vllm,) = PROJECT["project"]["optional-dependencies"]["vllm"]
    assert re.search(r"vllm-openai:v(\S+)", DOCKERFILE)[1] in Requirement(vllm).specifier
    sources = {"pyproject.toml", PROJECT["project"]["readme"], *PROJECT["tool"]["setuptools"]["package-dir"].values()}
    sources |= set(PROJECT["project"].get("license-files", []))
    assert set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) >= sources


def test_vllm_brings_all_that_weft_needs_so_the_image_installs_weft_alone():
    pytest.importorskip("vllm")
    assert re.findall(r"pip install (.*)", DOCKERFILE) == ["--system --no-cache --no-deps /tmp/weft"]
    brought, pending = set(), ["vllm"]
    while pending:
        for requirement in map(Requirement, metadata.requires(pending.pop()) or []):
            name, marker = canonicalize_name(requirement.name), requirement.marker
            if name not in brought and (not marker or marker.evaluate({"extra": ""})):
                brought.add(name)
                pending.append(name)
    assert {canonicalize_name(Requirement(line).name) for line in PROJECT["project"]["dependencies"]} <= brought


@needs("docker-compose")
def test_composes_rollback_leaves_the_choice_to_vllm():
    (backend,) = re.findall(r"ATTENTION_BACKEND=(\w+)", (ROOT / "docs" / "deployment.md").read_text("utf-8"))
    assert compose(**SETTINGS, ATTENTION_BACKEND=backend)["server"]["command"][1] == "--attention-backend=auto"


@needs("docker-compose")
def test_compose_passes_settings_on_as_text_and_listens_on_loopback():
    services = compose(**SETTINGS)
    assert services["server"]["command"][:2] == [SETTINGS["MODEL"], "--attention-backend=WEFT"]
    assert services["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD"] == SETTINGS["GRAFANA_PASSWORD"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}


@needs("docker-compose")
@pytest.mark.parametrize("name", SETTINGS)
def test_compose_has_no_default_model_or_password(name):
    settings = {"PATH": os.environ["PATH"], **SETTINGS, name: ""}
    result = subprocess.run(COMPOSE, env=settings, capture_output=True, text=True)
    assert result.returncode and name in result.stderr


@needs("docker-compose")
def test_composes_services_find_their_files_and_each_other():
    services = compose(**SETTINGS)
    addresses = {f"{name}:{port['target']}" for name, service in services.items() for port in service["ports"]}
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    mounts = {volume["target"]: Path(volume["source"]) for volume in volumes if volume["type"] == "bind"}

    def read(mount):
        return yaml.safe_load(min(mounts[mount].iterdir()).read_text(encoding="utf-8"))

    assert read("/etc/prometheus")["scrape_configs"][0]["static_configs"][0]["targets"][0] in addresses
    assert read("/etc/grafana/provisioning/datasources")["datasources"][0]["url"].removeprefix("http://") in addresses
    assert read(read("/etc/grafana/provisioning/dashboards")["providers"][0]["options"]["path"]) == DASHBOARD


@needs("kustomize")
@pytest.mark.parametrize(
    ("folder", "backends", "targets"),
    [
        ("kubernetes", ["--attention-backend=WEFT"], ["weft", "baseline"]),
        ("kubernetes/canary", ["--attention-backend=WEFT"], ["weft", "canary"]),
        ("kubernetes/baseline", [], ["auto", "baseline"]),
    ],
)
def test_every_pod_is_served_probed_scraped_and_cached(folder, backends, targets):
    resources, spec = kustomize(folder), deployment(folder)["spec"]
    service, monitor = resources["Service", "llm"]["spec"], resources["PodMonitor", "llm"]["spec"]
    assert service.keys() == {"selector", "ports"}  # so it is reachable inside the cluster only
    labels, (container,) = spec["template"]["metadata"]["labels"], spec["template"]["spec"]["containers"]
    for selector in spec["selector"]["matchLabels"], service["selector"], monitor["selector"]["matchLabels"]:
        assert selector.items() <= labels.items()
    ports = {container[f"{probe}Probe"]["httpGet"]["port"] for probe in ("startup", "readiness", "liveness")}
    ports |= {service["ports"][0]["targetPort"], monitor["podMetricsEndpoints"][0]["port"]}
    assert ports == {port["name"] for port in container["ports"]}
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert mounts.keys() == {volume["name"] for volume in spec["template"]["spec"]["volumes"]}
    assert f"TRITON_CACHE_DIR={mounts['cache']}/" in DOCKERFILE
    assert container["image"].endswith(f":{PROJECT['project']['version']}")
    assert [flag for flag in container["args"] if "attention" in flag] == backends
    assert [labels[label] for label in monitor["podTargetLabels"]] == targets


@needs("kustomize")
def test_a_rollout_or_rollback_keeps_the_replicas_and_stops_none_before_its_successor_is_ready():
    weft, baseline = deployment("kubernetes"), deployment("kubernetes/baseline")
    for resource in weft, baseline:
        assert "replicas" not in resource["spec"]
        assert resource["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
        del resource["spec"]["template"]
    assert weft == baseline


@needs("kustomize")
def test_the_canary_touches_no_other_replica():
    canary, others = deployment("kubernetes/canary"), deployment("kubernetes")
    assert canary["metadata"]["name"] != others["metadata"]["name"]
    for one, other in (canary, others), (others, canary):
        selector, labels = one["spec"]["selector"]["matchLabels"], other["spec"]["template"]["metadata"]["labels"]
        assert not selector.items() <= labels.items()


@needs("kustomize")
def test_a_pod_has_time_to_start_and_to_finish_its_requests():
    spec = deployment("kubernetes")["spec"]
    pod = spec["template"]["spec"]
    (container,) = pod["containers"]
    probe, (_, pause) = container["startupProbe"], container["lifecycle"]["preStop"]["exec"]["command"]
    (drain,) = re.findall(r"--shutdown-timeout=(\d+)", " ".join(container["args"]))
    assert spec["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + int(drain)


def test_the_docs_apply_each_folder_and_no_other():
    applied = re.findall(r"--kustomize deploy/([\w/]+)", (ROOT / "docs" / "deployment.md").read_text("utf-8"))
    assert set(applied) == {"kubernetes", "kubernetes/baseline", "kubernetes/canary"}


@needs("kustomize")
def test_kubernetes_gets_the_same_rules_and_dashboard():
    resources = kustomize("kubernetes")
    assert resources["PrometheusRule", "weft"]["spec"] == yaml.safe_load(RULES.read_text()), "run shared/copy-rules"
    assert json.loads(resources["ConfigMap", "weft-dashboard"]["data"]["weft.json"]) == DASHBOARD
