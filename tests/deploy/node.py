"""What a node and KEDA would do with the objects that the API server holds, as local processes.

Free ports on loopback stand in for a pod's own, folders for its volumes, and this machine's
programs for its image.
"""

import base64
import contextlib
import math
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import httpx
import psycopg
from psycopg import sql

from benchmarks.postgres import Postgres
from benchmarks.rig import clean_environment, free_port, redis_program, wait_for
from tests.programs import needed


def selects(selector, workload):
    return selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()


def may_reach(namespace, caller, callee, port):
    """Read the network policies, of whose peers only those within the namespace can match."""
    policies = [each["spec"] for each in namespace.all("networkpolicies").values()]
    own = [each for each in policies if selects(each["podSelector"]["matchLabels"], callee)]
    return not own or any(
        port in [each["port"] for each in rule["ports"]]
        and (
            "from" not in rule
            or any(selects(each["podSelector"]["matchLabels"], caller) for each in rule["from"])
        )
        for policy in own
        for rule in policy.get("ingress", ())
    )


class Node:
    def __init__(self, rig, namespace, claims=()):
        """`claims` has a folder for each claim that the user has made."""
        self.rig, self.namespace, self.claims = rig, namespace, dict(claims)
        self.ports = defaultdict(free_port)

    def pod(self, prefix, place=0):
        workloads = self.namespace.workloads()
        [name] = (each for each in workloads if each.startswith(f"llm-{prefix}"))
        return Pod(self, workloads[name], place)

    def secret(self, name, key, **_):
        return base64.b64decode(self.namespace.ask("GET", "secrets", name)["data"][key]).decode()

    def resolve(self, text, caller=None):
        """Follow each Service that `text` names to the pod's port, if the caller may reach that."""

        def follow(found):
            service = self.namespace.ask("GET", "services", found[1])["spec"]
            [port] = (
                each["targetPort"] for each in service["ports"] if each["port"] == int(found[2])
            )
            workloads = self.namespace.workloads().values()
            [callee] = (each for each in workloads if selects(service["selector"], each))
            assert not caller or may_reach(self.namespace, caller, callee, port)
            return f"127.0.0.1:{Pod(self, callee).port(port)}"

        short = "|" if caller else ""  # Only a pod of the namespace can leave that out.
        return re.sub(rf"(llm-[a-z]+)(?:\.{self.namespace.name}\.svc{short}):(\d+)", follow, text)

    def scale(self, name):
        """Ask as KEDA's metrics-api scaler does, and set and return the number of workers."""
        scaled = self.namespace.ask("GET", "scaledobjects", name)["spec"]
        [trigger] = scaled["triggers"]
        asked = trigger["metadata"]
        assert (trigger["type"], asked["authMode"]) == ("metrics-api", "bearer")
        assert {type(each) for each in asked.values()} == {str}
        login = self.namespace.all("triggerauthentications")[trigger["authenticationRef"]["name"]]
        given = {
            each["parameter"]: self.secret(**each) for each in login["spec"]["secretTargetRef"]
        }
        headers = {"Authorization": f"Bearer {given['token']}"}
        answer = httpx.get(self.resolve(asked["url"]), headers=headers, trust_env=False, timeout=60)
        value = answer.raise_for_status().json()[asked["valueLocation"]]
        wanted = math.ceil(value / float(asked["targetValue"]))
        replicas = min(max(wanted, scaled["minReplicaCount"]), scaled["maxReplicaCount"])
        self.namespace.ask(
            *("PATCH", "deployments", f"{scaled['scaleTargetRef']['name']}/scale"),
            json={"spec": {"replicas": replicas}},
            headers={"Content-Type": "application/merge-patch+json"},
        )
        return replicas


class Pod:
    """One of a pod's containers, by its place among them."""

    def __init__(self, node, workload, place=0):
        self._node, self._workload = node, workload
        self.spec = workload["spec"]["template"]["spec"]
        self.container = self.spec["containers"][place]
        self._ports = {
            port["name"]: port["containerPort"]
            for each in self.spec["containers"]
            for port in each.get("ports", ())
        }

    def port(self, name):
        return self._node.ports[self._ports[name]]

    def start(self):
        self.env = {}
        for each in self.container["env"]:
            self.env[each["name"]] = (
                self._local(each["value"])
                if "value" in each
                else self._node.secret(**each["valueFrom"]["secretKeyRef"])
            )
        words = [*self.container.get("command", ()), *self.container["args"]]
        program, *arguments = map(self._local, words)
        folders = [Path(each).resolve().parent for each in (redis_program(), needed("postgres"))]
        search = [Path(sys.prefix, "bin"), *folders, os.environ["PATH"]]
        self.env |= {
            "PATH": os.pathsep.join(map(str, search)),
            # The image sets this too. Here the kernels have been compiled already.
            "TOKENSPOOL_KERNEL_DIR": os.path.expanduser("~/.cache/tokenspool"),
        }
        if program == "postgres":
            self.process = self._start_postgres(arguments)
        else:
            arguments += ["--bind", "127.0.0.1"] * (program == "redis-server")
            self.process = self._node.rig.run(program, *arguments, env=self.env)
        return self

    def _start_postgres(self, arguments):
        """Do as the official image's entry point does."""
        rules = self._node.rig.folder / "pg_hba.conf"
        rules.write_text("local all all trust\nhost all all all scram-sha-256\n")
        server = Postgres(self._node.rig, *arguments, "-h", "127.0.0.1", "-c", f"hba_file={rules}")
        user, database = (sql.Identifier(self.env[f"POSTGRES_{each}"]) for each in ("USER", "DB"))
        with psycopg.connect(server.url, port=self.port("postgresql"), autocommit=True) as admin:
            password = self.env["POSTGRES_PASSWORD"]
            admin.execute(sql.SQL("CREATE USER {} PASSWORD {}").format(user, password))
            admin.execute(sql.SQL("CREATE DATABASE {} OWNER {}").format(database, user))
        return server

    def exec(self, *command):
        how = {"env": clean_environment() | self.env, "capture_output": True, "text": True}
        return subprocess.run(list(map(self._local, command)), **how)

    def passes(self, probe):
        if "exec" in probe:
            return self.exec(*probe["exec"]["command"]).returncode == 0
        url = f"http://127.0.0.1:{self.port(probe['httpGet']['port'])}{probe['httpGet']['path']}"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).is_success

    @property
    def probes(self):
        kinds = ("startupProbe", "readinessProbe", "livenessProbe")
        return [self.container[each] for each in kinds if each in self.container]

    def until_ready(self):
        def is_ready():
            assert self.process.popen.poll() is None, self.process.output
            return all(map(self.passes, self.probes))

        wait_for(is_ready, 180, f"the probes of {self.container['name']}")
        return self

    def stop(self):
        """Stop it within its grace period, and return its exit status."""
        self.process.popen.terminate()
        return self.process.popen.wait(self.spec["terminationGracePeriodSeconds"])

    def _local(self, text):
        text = self._node.resolve(text, self._workload).replace("0.0.0.0", "127.0.0.1")
        for name, number in self._ports.items():
            text = re.sub(rf"(?<![\w:]){number}\b", str(self.port(name)), text)
        flag, _, value = text.rpartition("=")
        for mount in self.container.get("volumeMounts", ()):
            if Path(value).is_relative_to(mount["mountPath"]):
                value = str(
                    self.folder(mount["name"]) / Path(value).relative_to(mount["mountPath"])
                )
                text = f"{flag}={value}" if flag else value
                break
        return re.sub(r"\$\((\w+)\)", lambda found: self.env[found[1]], text)

    def folder(self, name):
        for volume in self.spec.get("volumes", ()):
            if volume["name"] == name and "persistentVolumeClaim" in volume:
                return self._node.claims[volume["persistentVolumeClaim"]["claimName"]]
        folder = self._node.rig.folder / f"{self._workload['metadata']['name']}-{name}"
        folder.mkdir(exist_ok=True)
        return folder
