"""Kubernetes' own API server and controllers in a network namespace, and a stand-in for all that runs on its nodes."""

import asyncio
import json
import secrets
import shutil
import subprocess

import hosts as namespaces
import pytest
from jobs.recipes import eventually
from nodes import PATH, Nodes

PROGRAMS = "etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl", "nft"
needs_kubernetes = pytest.mark.skipif(
    not (namespaces.available() and all(map(shutil.which, PROGRAMS))), reason="needs root and Kubernetes' servers"
)


class Kubernetes(Nodes):
    """The servers are on the hub's loopback. Each pod gets the next of the other hosts."""

    async def boot(self):
        self.pods, token = {}, secrets.token_hex(16)  # the host and the process of each, by name
        self._env = {"PATH": PATH, "HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")}
        (self.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "certificates/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        subprocess.run(["openssl", "genrsa", "-out", self.folder / "key"], check=True, capture_output=True)
        self._serve("etcd --data-dir=etcd")
        self._serve(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --cert-dir=certificates "
            f"--advertise-address={self.hosts.address(self.hosts.HUB)} --service-cluster-ip-range=10.99.0.128/25 "
            "--token-auth-file=tokens --service-account-issuer=test --service-account-key-file=key "
            "--service-account-signing-key-file=key --disable-admission-plugins=ServiceAccount"
        )
        await eventually(lambda: not self.kubectl("get --raw /readyz", check=False).returncode)

    def _serve(self, command):
        words = command.split()
        self.start(self.hosts.command(self.hosts.HUB, *words), f"{words[0]}.log", self._env)

    def kubectl(self, arguments, input="", check=True):
        command = self.hosts.command(self.hosts.HUB, "kubectl", *arguments.split())
        done = subprocess.run(command, input=input, cwd=self.folder, env=self._env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

    def get(self, what):
        return json.loads(self.kubectl(f"get {what} --output=json").stdout)

    async def run_pods(self):
        """Do the work of the scheduler, the kubelets, kube-proxy and DNS, until cancelled."""
        controllers = "--controllers=job,deployment,replicaset --leader-elect=false --secure-port=0"
        self._serve(f"kube-controller-manager --kubeconfig=kubeconfig {controllers}")
        services = self.get("services --field-selector=metadata.name!=kubernetes")["items"]
        for service in services:
            self.name(service["spec"]["clusterIP"], service["metadata"]["name"])
        while True:
            for pod in self.get("pods")["items"]:
                if (name := pod["metadata"]["name"]) not in self.pods:
                    self._start_pod(pod, services)
                elif "deletionTimestamp" in pod["metadata"]:
                    continue  # its node is dead, and reports nothing
                elif pod["status"]["phase"] == "Running" and (status := self.pods[name][1].poll()) is not None:
                    self._report(name, "Failed" if status else "Succeeded")
            await asyncio.sleep(1)

    def lose_node_of(self, name):
        """Its pod is evicted, and stays terminating, since no kubelet says that it has ended."""
        self.power_off(*self.pods[name])
        self.kubectl(f"delete pod {name} --wait=false")

    def _start_pod(self, pod, services):
        name, host, (container,) = pod["metadata"]["name"], len(self.pods), pod["spec"]["containers"]
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": f"node{host}"}}
        self.kubectl("create --filename=-", json.dumps(binding))
        for service in services:
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                self._route(service["spec"], host)
        claims = {volume["name"]: volume["persistentVolumeClaim"] for volume in pod["spec"].get("volumes", [])}
        mounts = [(self._volume(claims[each["name"]]), each["mountPath"]) for each in container.get("volumeMounts", [])]
        env = {"PATH": PATH} | {each["name"]: self._value(pod, **each["valueFrom"]) for each in container["env"]}
        command = self.command(host, name, *container["command"], *container.get("args", []), mounts=mounts)
        self.pods[name] = host, self.start(command, f"{name}.log", env)
        self._report(name, "Running")

    def _volume(self, claim):
        folder = self.folder / self.get(f"persistentvolumeclaim {claim['claimName']}")["metadata"]["uid"]
        folder.mkdir(exist_ok=True)
        return folder

    def _value(self, pod, secretKeyRef=None, fieldRef=None):
        if fieldRef:
            return pod["metadata"]["labels"][fieldRef["fieldPath"].removeprefix("metadata.labels['").removesuffix("']")]
        template = f"--output=go-template={{{{.data.{secretKeyRef['key']}|base64decode}}}}"
        return self.kubectl(f"get secret {secretKeyRef['name']} {template}").stdout

    def _route(self, service, target):
        (port,) = service["ports"]
        rule = f"ip daddr {service['clusterIP']} tcp dport {port['port']}"
        rule += f" dnat to {self.hosts.address(target)}:{port['targetPort']}"
        table = f"table ip proxy {{ chain way_out {{ type nat hook output priority -100; {rule}; }}; }}"
        for host in range(self.hosts.count):
            subprocess.run(self.hosts.command(host, "nft", f"flush ruleset; {table}"), check=True)

    def _report(self, name, phase):
        self.kubectl(f'patch pod {name} --subresource=status --patch={{"status":{{"phase":"{phase}"}}}}')
