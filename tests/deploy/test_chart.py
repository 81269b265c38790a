import json
import re
import tomllib

import pytest
import yaml

from itemfold.cache.http.tokens import sign
from itemfold.kafka.topics import ALL_TOPICS, topic_settings
from tests.analytics.receiver import Receiver
from tests.deploy.image import local_environment, stages
from tests.deploy.tools import ROOT, attempt, output_of, tool
from tests.deploy.traffic import SESSION, traffic
from tests.security.cluster import KEY_PASSWORD, PASSWORD, USER, SecuredCluster
from tests.support.deployment import Deployment
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deploy

CHART = ROOT / "deploy/helm/itemfold"
LEAST = {"kafka": {"bootstrapServers": "127.0.0.1:9092"}}
EVERYTHING = {
    **LEAST,
    "topics": {"strimzi": {"enabled": True, "cluster": "events"}},
    "cache": {"enabled": True, "token": {"name": "api"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {"enabled": True},
    "keda": {"enabled": True, "prometheusAddress": "http://prometheus:9090", "authenticationRef": "reader"},
}


def template(values, release="itemfold"):
    return attempt(tool("helm"), "template", release, CHART, "--namespace=agents", "-f-", input=json.dumps(values))


def render(values, release="itemfold"):
    done = template(values, release)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each}


def of_kind(manifests, kind):
    return [manifest for (found, _), manifest in manifests.items() if found == kind]


@pytest.mark.parametrize("values", [LEAST, EVERYTHING], ids=["least", "everything"])
def test_the_chart_lints(values):
    assert "0 chart(s) failed" in output_of(tool("helm"), "lint", "--strict", CHART, "-f-", input=json.dumps(values))


def test_the_chart_names_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_by_default_it_needs_no_custom_resource():
    assert {kind for kind, _ in render(LEAST)} == {"StatefulSet", "Service", "PodDisruptionBudget"}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"kafka": {}}, "kafka.bootstrapServers is required"),
        ({"operator": {"replica": 3}}, "replica"),
        ({"operator": {"replicas": 13}}, "more than topics.partitions"),
        ({"cache": {"enabled": True}}, "cache.token.name is required"),
        ({"kafka": {**LEAST["kafka"], "sasl": {"password": "in the clear"}}}, "password"),
        ({"keda": {**EVERYTHING["keda"], "minReplicas": 0}}, "minReplicas"),
        ({"keda": {**EVERYTHING["keda"], "maxReplicas": 13}}, "more than topics.partitions"),
        ({"serviceMonitor": {"enabled": False}}, "keda needs serviceMonitor"),
        ({"operator": {"storage": {"size": "20GB"}}}, "size"),
        ({"operator": {"extraEnv": [{"value": "1"}]}}, "name"),
        ({"operator": {"extraEnv": [{"name": "ITEMFOLD_HTTP_PORT", "value": "80"}]}}, "the Service use port 9464"),
    ],
)
def test_values_that_cannot_work_are_refused(change, complaint):
    done = template(EVERYTHING | change)
    assert done.returncode != 0
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("values", "claim", "modes"),
    [
        ({}, "itemfold-cache-archive", [["ReadWriteOnce"]]),
        ({"replicas": 2}, "itemfold-cache-archive", [["ReadWriteMany"]]),
        ({"archive": {"existingClaim": "ours"}}, "ours", []),
        ({"archive": {"bucket": "s3://ours/archive"}}, None, []),
    ],
)
def test_the_archive_has_a_volume_that_outlives_the_release_or_a_bucket(values, claim, modes):
    manifests = render(LEAST | {"cache": EVERYTHING["cache"] | values})
    pod, made = (
        manifests["StatefulSet", "itemfold-cache"]["spec"]["template"]["spec"],
        of_kind(manifests, "PersistentVolumeClaim"),
    )
    (location,) = (each["value"] for each in pod["containers"][0]["env"] if each["name"] == "ITEMFOLD_ARCHIVE")

    assert pod["volumes"][-1].get("persistentVolumeClaim", {}).get("claimName") == claim
    assert location == ("/var/lib/itemfold-archive/archive" if claim else "s3://ours/archive")
    assert [each["spec"]["accessModes"] for each in made] == modes
    assert all(each["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"} for each in made)


def test_pods_are_restricted_and_a_restore_holds_up_nothing():
    manifests = render(EVERYTHING)
    for name in ("itemfold-operator", "itemfold-cache"):
        spec = manifests["StatefulSet", name]["spec"]
        pod, (container,) = spec["template"]["spec"], spec["template"]["spec"]["containers"]
        user = pod["securityContext"]

        assert f"{user['runAsUser']}:{user['runAsGroup']}" == dict(stages()[-1])["USER"]
        assert user["runAsNonRoot"] and user["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert pod["enableServiceLinks"] is False
        assert spec["podManagementPolicy"] == "Parallel"
        assert {container[probe]["httpGet"]["path"] for probe in ("startupProbe", "livenessProbe")} == {"/healthz"}
        assert manifests["Service", spec["serviceName"]]["spec"]["publishNotReadyAddresses"]
        assert manifests["PodDisruptionBudget", name]["spec"]["selector"] == spec["selector"]


def test_strimzi_makes_the_topics_that_the_command_would():
    values = {**LEAST, "topics": {**EVERYTHING["topics"], "partitions": 5, "maxRecordBytes": 50_000_000}}
    topics = [topic["spec"] for topic in of_kind(render(values), "KafkaTopic")]

    assert {topic["partitions"] for topic in topics} == {5}
    assert {topic["topicName"]: topic["config"] for topic in topics} == {
        f"itemfold.{name}": topic_settings(name, 50_000_000) for name in ALL_TOPICS
    }


def test_the_state_topic_shares_only_the_settings_that_it_does_with_the_command():
    shared = {"min.insync.replicas": "2", "max.message.bytes": "2000000"}
    strimzi = EVERYTHING["topics"]["strimzi"] | {"config": shared | {"retention.ms": "1", "cleanup.policy": ""}}
    topics = of_kind(render(LEAST | {"topics": {"strimzi": strimzi}}), "KafkaTopic")
    settings = {topic["spec"]["topicName"]: topic["spec"]["config"] for topic in topics}

    assert settings.pop("itemfold.state") == topic_settings("state") | shared
    assert list(settings.values()) == [shared | {"retention.ms": "1"}] * 6


def test_the_scaler_reads_the_job_that_the_monitor_scrapes():
    manifests = render(EVERYTHING)
    monitor = manifests["ServiceMonitor", "itemfold"]["spec"]
    scaler = manifests["ScaledObject", "itemfold-operator"]["spec"]
    labels = [service["metadata"]["labels"] for service in of_kind(manifests, "Service")]
    scraped = [each for each in labels if monitor["selector"]["matchExpressions"][0]["key"] in each]

    assert all(monitor["selector"]["matchLabels"].items() <= each.items() for each in scraped)
    assert sorted(each[monitor["jobLabel"]] for each in scraped) == ["itemfold-cache", "itemfold-operator"]
    assert '{namespace="agents", job="itemfold-operator"}' in scaler["triggers"][0]["metadata"]["query"]
    assert "replicas" not in manifests["StatefulSet", scaler["scaleTargetRef"]["name"]]["spec"]


def test_the_rules_reach_the_cluster_unchanged():
    rules = yaml.safe_load((ROOT / "dashboards/prometheus/rules.yaml").read_text())
    assert render(EVERYTHING)["PrometheusRule", "itemfold"]["spec"] == rules


def test_long_release_names_give_short_and_distinct_names():
    first, second = (render(EVERYTHING, "r" * 52 + last) for last in "ab")

    assert first.keys().isdisjoint(second)
    assert all(len(name) <= (52 if kind == "StatefulSet" else 63) for kind, name in first)


def start_pod(deployment, stateful_set, secrets):
    """Do what a kubelet would for the first pod: mount its volumes, resolve its variables and run its command."""
    name, pod = stateful_set["metadata"]["name"] + "-0", stateful_set["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    home = deployment.directory / name
    claims = [claim["metadata"] for claim in stateful_set["spec"]["volumeClaimTemplates"]]
    for volume in pod["volumes"] + claims:
        (home / volume["name"]).mkdir(parents=True)
        for source in volume.get("projected", {}).get("sources", []):
            for item in source["secret"]["items"]:
                (home / volume["name"] / item["path"]).write_text(secrets[source["secret"]["name"]][item["key"]])
    fields = {"metadata.name": name}
    env = {e["name"]: e.get("value") or fields[e["valueFrom"]["fieldRef"]["fieldPath"]] for e in container["env"]}
    assert [port["containerPort"] for port in container["ports"]] == [int(env["ITEMFOLD_HTTP_PORT"])]
    mounts = {mount["mountPath"]: home / mount["name"] for mount in container["volumeMounts"]}

    service = deployment.start(*container["args"], env=local_environment(container["args"], env, mounts)).ready()
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert service.get(container[probe]["httpGet"]["path"])[0] == 200
    return service


def test_the_rendered_pods_fold_and_serve_on_a_secured_cluster(tmp_path):
    with (
        SecuredCluster(tmp_path) as cluster,
        Deployment(cluster.broker.address, tmp_path) as deployment,
        Receiver() as receiver,
    ):
        pem = {"ca.crt": "ca.pem", "tls.crt": "client.pem", "tls.key": "client.key"}
        secrets = {
            "tls": {key: (cluster.files / file).read_text() for key, file in pem.items()} | {"password": KEY_PASSWORD},
            "login": {"password": PASSWORD},
            "api": {"token": "a-token", "key": "k" * 32},
        }
        scram = {"username": USER, "password": {"name": "login"}}
        values = {
            "kafka": {
                "bootstrapServers": cluster.broker.addresses["MUTUAL"],
                "prefix": deployment.prefix,
                "securityProtocol": "SSL",
                "tls": {part: {"name": "tls"} for part in ("ca", "certificate", "key", "keyPassword")},
            },
            "operator": {"idNamespace": "eu: west", "deltas": False, "cloudevents": True, "eraseWithLastThread": True},
            "export": {"enabled": True, "text": True, "keepLabels": ["tenant"]},
            "traces": {"url": receiver.url},
            "cache": {
                "enabled": True,
                "token": {"name": "api"},
                "signingKey": {"name": "api"},
                "previousSigningKey": {"name": "api"},
                "activity": False,
                "allowOrigins": ["https://app.invalid"],
                "kafka": {
                    "bootstrapServers": cluster.broker.addresses["SASLTLS"],
                    "securityProtocol": "SASL_SSL",
                    "sasl": scram,
                },
            },
        }
        manifests = render(values)
        deployment.create_topics(2).produce(traffic())

        start_pod(deployment, manifests["StatefulSet", "itemfold-operator"], secrets)
        cache = start_pod(deployment, manifests["StatefulSet", "itemfold-cache"], secrets)

        history = f"/v1/sessions/{SESSION}/history"
        wait_until(lambda: cache.get(history, {"Authorization": "Bearer a-token"})[0] == 200, "a history")
        assert cache.get(history)[0] == 401
        assert cache.get(history, {"Authorization": f"Bearer {sign('k' * 32, SESSION, {}, 60)}"})[0] == 200
        start_pod(deployment, manifests["StatefulSet", "itemfold-export"], secrets)
        start_pod(deployment, manifests["StatefulSet", "itemfold-traces"], secrets)
        wait_until(lambda: receiver.spans, "a trace")
        assert "itemfold-itemfold-operator-0" in deployment.itemfold("status").stdout
        assert "ce_type" in dict(deployment.read("items")[0].headers())


def test_the_manuals_values_render():
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)[1]
    manifests = render(yaml.safe_load(example))

    for component in ("operator", "cache"):
        secrets = manifests["StatefulSet", f"itemfold-{component}"]["spec"]["template"]["spec"]["volumes"][1]
        names = {source["secret"]["name"] for source in secrets["projected"]["sources"]}
        assert names - {"itemfold-api"} == {"events-cluster-ca-cert", f"itemfold-{component}"}


def test_one_topic_has_settings_of_its_own_and_extensions_reach_both_commands():
    own = {"raw": {"retention.ms": "2"}, "state": {"segment.ms": ""}}
    strimzi = {"enabled": True, "cluster": "events", "config": {"retention.ms": "1"}, "configByTopic": own}
    kafka = {**LEAST["kafka"], "sasl": {"extensions": {"pool": "p 1"}}}
    manifests = render(EVERYTHING | {"topics": {"strimzi": strimzi}, "kafka": kafka})
    settings = {topic["spec"]["topicName"]: topic["spec"]["config"] for topic in of_kind(manifests, "KafkaTopic")}

    assert [settings[f"itemfold.{name}"].get("retention.ms") for name in ("raw", "items", "state")] == ["2", "1", None]
    assert "segment.ms" not in settings["itemfold.state"]
    for workload in of_kind(manifests, "StatefulSet"):
        assert "--sasl-extension=pool=p 1" in workload["spec"]["template"]["spec"]["containers"][0]["args"]
