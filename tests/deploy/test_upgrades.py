"""The chart, installed and upgraded on a real API server."""

import json
import os
import re
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.deploy.kubernetes import control_plane
from tests.deploy.test_chart import CHART, EVERYTHING, LEAST
from tests.deploy.tools import ROOT, output_of, tool
from tests.support.release import LATEST
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deploy

ALL_PARTS = EVERYTHING | {"export": {"enabled": True}}
UNSCALED = ALL_PARTS | {"keda": EVERYTHING["keda"] | {"enabled": False, "maxReplicas": 8}}
OPERATOR = "statefulset/itemfold-operator"


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    assert not output_of(tool("helm"), "version", "--short").startswith("v3"), "these tests need Helm 4 on PATH"
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


class Namespace:
    """One that admits only pods of the restricted Pod Security Standard."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"n{uuid.uuid4().hex[:8]}"
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def helm(self, *arguments, **options):
        return self.cluster.attempt("helm", "--namespace", self.name, *arguments, **options)

    def kubectl(self, *arguments):
        return self.cluster.kubectl("--namespace", self.name, *arguments)

    def try_upgrade(self, values, *settings, release="itemfold", chart=CHART):
        flags = (each if each.startswith("--") else f"--set={each}" for each in settings)
        return self.helm("upgrade", "--install", release, chart, "-f-", *flags, input=json.dumps(values))

    def upgrade(self, *arguments, **options):
        done = self.try_upgrade(*arguments, **options)
        assert done.returncode == 0, done.stderr

    def refusal(self, *arguments):
        """What Helm says of an upgrade that fails before it has changed anything."""
        before = self.specs()
        done = self.try_upgrade(*arguments)
        assert done.returncode != 0
        assert self.specs() == before
        assert json.loads(self.helm("status", "itemfold", "--output=json").stdout)["info"]["status"] == "deployed"
        return done.stderr

    def get(self, what):
        found = json.loads(self.kubectl("get", what, "--output=json"))
        return found.get("items", found)

    def specs(self):
        return {each["metadata"]["uid"]: each["spec"] for each in self.get("statefulsets,kafkatopics")}

    def pods(self, count):
        """Wait for so many pods, and return their ids."""
        wait_until(lambda: len(self.get("pods")) == count, lambda: self.kubectl("get", "events"))
        return {pod["metadata"]["uid"] for pod in self.get("pods")}

    def replicas(self):
        return self.get(OPERATOR)["spec"]["replicas"]

    def variables(self):
        return self.get(OPERATOR)["spec"]["template"]["spec"]["containers"][0]["env"]


@pytest.fixture
def namespace(kubernetes):
    return Namespace(kubernetes)


@pytest.fixture(scope="module")
def installed(kubernetes):
    """A release for the tests that change nothing."""
    namespace = Namespace(kubernetes)
    namespace.upgrade(UNSCALED)
    return namespace


@pytest.fixture
def released_chart(tmp_path):
    archive = subprocess.check_output(["git", "archive", f"{LATEST}:deploy/helm/itemfold"], cwd=ROOT)
    subprocess.run(["tar", "-xf-", "-C", tmp_path], input=archive, check=True)
    return tmp_path


def test_every_pod_is_admitted_as_restricted(installed):
    installed.pods(4)

    names = [pod["metadata"]["name"].removeprefix("itemfold-") for pod in installed.get("pods")]
    assert names == ["cache-0", "export-0", "operator-0", "operator-1"]


def test_the_latest_release_upgrades_and_rolls_back_in_place(namespace, released_chart):
    namespace.upgrade(UNSCALED, chart=released_chart)
    before = namespace.specs()

    namespace.upgrade(UNSCALED)
    assert namespace.specs().keys() == before.keys()
    assert namespace.get("pvc/itemfold-cache-archive")

    assert namespace.helm("rollback", "itemfold").returncode == 0
    assert namespace.specs() == before


def test_the_topics_and_the_archive_outlive_the_release_and_keep_their_partitions(namespace):
    def kept():
        return [each["metadata"]["uid"] for each in (*namespace.get("kafkatopics"), namespace.get(archive))]

    archive = "pvc/itemfold-cache-archive"
    namespace.upgrade(ALL_PARTS)
    before = kept()

    assert namespace.helm("uninstall", "itemfold").returncode == 0
    assert "cannot be changed from 12 to 24" in namespace.try_upgrade(ALL_PARTS, "topics.partitions=24").stderr
    namespace.upgrade(ALL_PARTS)

    assert kept() == before and len(before) == 8


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("topics.partitions=24", "topics.partitions cannot be changed from 12 to 24.* second release"),
        ("topics.partitions=6", "topics.partitions cannot be changed from 12 to 6"),
        ("kafka.prefix=other", "kafka.prefix cannot be changed.* second release"),
        ("operator.storage.size=10Gi", "operator.storage.size was 20Gi.* stay as they are"),
        ("cache.storage.size=1Ti", "cache.storage.size was 50Gi.* To grow"),
        ("export.storage.className=fast", 'export.storage.className was ""'),
        ("cache.replicas=2", "cannot become ReadWriteMany.* copy the archive"),
        ("cache.archive.storage.className=fast", "cache.archive.storage.className cannot be changed"),
        ("cache.archive.storage.size=100G", "cache.archive.storage.size cannot shrink: it is 100Gi"),
    ],
)
def test_an_upgrade_that_cannot_work_is_refused_with_advice(installed, change, complaint):
    assert re.search(complaint, installed.refusal(UNSCALED, change, "logLevel=debug"))


def test_sizes_that_kubernetes_rewrites_and_fewer_caches_are_no_change(namespace):
    sizes = ["operator.storage.size=1.5Gi", "cache.storage.size=2000M", "export.storage.size=1.1Gi"]
    sizes.append("cache.archive.storage.size=1024Gi")
    namespace.upgrade(UNSCALED, *sizes, "cache.replicas=2")

    namespace.upgrade(UNSCALED, *sizes, "cache.replicas=1")

    assert namespace.get("statefulset/itemfold-cache")["spec"]["replicas"] == 1


def test_following_the_advice_grows_the_volumes_and_keeps_the_pods(kubernetes, namespace):
    growing = {"metadata": {"name": "growing"}, "provisioner": "tests", "allowVolumeExpansion": True}
    kubernetes.create({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", **growing})
    settings = ["operator.storage.className=growing", "keda.enabled=true"]
    namespace.upgrade(UNSCALED, *settings)
    namespace.kubectl("scale", OPERATOR, "--replicas=3")
    pods = namespace.pods(5)
    claims = [f"pvc/state-itemfold-operator-{number}" for number in range(3)]
    namespace.kubectl("patch", *claims, "--subresource=status", '--patch={"status": {"phase": "Bound"}}')
    settings.append("operator.storage.size=40Gi")

    advice = namespace.refusal(UNSCALED, *settings)
    commands = re.findall(r"^  (kubectl .*)", advice, re.M)
    path = os.pathsep.join([str(Path(tool("kubectl")).parent), os.environ["PATH"]])
    output_of("sh", "-ec", "\n".join(commands), env=kubernetes.env | {"PATH": path})
    namespace.upgrade(UNSCALED, *settings, *re.findall(r"--set (\S+=\d+)", advice))

    sizes = [claim["spec"]["resources"]["requests"]["storage"] for claim in namespace.get("pvc")]
    assert sizes == ["100Gi", "50Gi", "50Gi", "40Gi", "40Gi", "40Gi"]
    assert (namespace.replicas(), namespace.pods(5)) == (3, pods)


def test_keda_takes_over_the_replicas_that_are_running(namespace):
    namespace.upgrade(UNSCALED, "operator.replicas=4")
    for _ in range(2):
        namespace.upgrade(UNSCALED, "keda.enabled=true")
        assert namespace.replicas() == 4

    for scaled in (6, 3):
        namespace.kubectl("scale", OPERATOR, f"--replicas={scaled}")  # As the autoscaler does.
        namespace.upgrade(UNSCALED, "keda.enabled=true")
        assert namespace.replicas() == scaled

    assert namespace.helm("rollback", "itemfold").returncode == 0
    assert namespace.replicas() == 3
    namespace.upgrade(UNSCALED, "operator.replicas=5", "--force-conflicts")
    assert namespace.replicas() == 5


def test_keda_keeps_the_replicas_of_a_release_that_is_patched_as_by_helm_3(namespace):
    namespace.upgrade(UNSCALED, "operator.replicas=4", "--server-side=false")
    namespace.upgrade(UNSCALED, "keda.enabled=true")
    assert namespace.replicas() == 4

    namespace.kubectl("scale", OPERATOR, "--replicas=6")
    namespace.upgrade(UNSCALED, "keda.enabled=true")
    assert namespace.replicas() == 6


def test_the_last_variable_of_a_name_wins(namespace):
    secret = {"name": "ITEMFOLD_PREFIX", "valueFrom": {"secretKeyRef": {"name": "ours", "key": "prefix"}}}
    extra = [{"name": "TZ", "value": "UTC"}, secret, {"name": "TZ", "value": "CET"}]
    namespace.upgrade(LEAST)
    before = namespace.variables()

    namespace.upgrade(LEAST | {"operator": {"extraEnv": extra}})
    assert namespace.variables() == [each for each in before if each["name"] != secret["name"]] + extra[1:]

    namespace.upgrade(LEAST)
    assert namespace.variables() == before


def test_a_variable_that_the_latest_release_repeated_keeps_its_value(namespace, released_chart):
    values = LEAST | {"operator": {"extraEnv": [{"name": "ITEMFOLD_PREFIX", "value": "ours"}]}}
    namespace.upgrade(values, "--server-side=false", chart=released_chart)

    namespace.upgrade(values)

    assert {each["name"]: each.get("value") for each in namespace.variables()}["ITEMFOLD_PREFIX"] == "ours"


def test_any_name_that_helm_takes_installs_beside_the_others(namespace):
    releases = ["a.b", "a-b", "2027", "r2027", "1.itemfold", "9" * 24 + "." + "z" * 28]
    for release in releases:
        namespace.upgrade(ALL_PARTS, release=release)

    assert len(namespace.pods(3 * len(releases))) == len(namespace.get("statefulsets"))
