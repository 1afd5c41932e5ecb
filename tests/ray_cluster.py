"""A real Ray cluster in a network namespace of its own, where nothing that Ray asks for can leave the machine.

    python -m tests.ray_cluster dataperf run --tune --ray auto train.py

runs that command beside a head with no CPUs and two nodes with two each. The cluster's address is in `$RAY_ADDRESS`.
A namespace needs Linux, and root or `CAP_SYS_ADMIN`.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_NETWORK = 0x40000000  # CLONE_NEWNET


def is_possible():
    if not all(map(shutil.which, ("unshare", "setsid", "ip"))):
        return False
    return not subprocess.run(["unshare", "--net", "ip", "link", "set", "lo", "up"], capture_output=True).returncode


class Cluster:
    """A server in the namespace holds the nodes. It is no descendant of ours, and ends them if we go."""

    def __init__(self, cores=None, **system_config):
        self.home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Short, for the paths of Ray's sockets.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # Else it asks for a cloud's.
        self.environment = {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes the loopback address.
            "RAY_AUTH_MODE": "token",
        }
        command = [
            "setsid",
            "--fork",
            "unshare",
            "--net",
            sys.executable,
            "-m",
            "tests.ray_cluster",
            "--serve",
            self.home,
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen(command, env=environment | self.environment, cwd=_ROOT, **pipes)
        self._server.wait()
        self.pid, self.address = self._ask("start", cores, system_config)
        self.environment["RAY_ADDRESS"] = self.address

    def add_node(self, name, cpus, cores=None, **variables):
        """Its processes have its name in `$NODE`, and may use these `cores`. Returns its id."""
        return self._ask("add", name, cpus, cores, {"NODE": name, **variables})

    def kill_node(self, name):
        """The first is called "head"."""
        self._ask("kill", name)

    def actors(self):
        """The node's name and the process id of each that lives. One that waits for a CPU has neither."""
        return self._ask("actors")

    @contextlib.contextmanager
    def entered(self):
        """This thread, and whatever it starts, is in the namespace and has the cluster's environment."""
        before = {name: os.environ.get(name) for name in self.environment}
        with open("/proc/thread-self/ns/net") as outside, open(f"/proc/{self.pid}/ns/net") as inside:
            _move_to(inside)
            os.environ.update(self.environment)
            try:
                yield self
            finally:
                for name, value in before.items():
                    os.environ.pop(name, None) if value is None else os.environ.update({name: value})
                _move_to(outside)

    def close(self):
        self._ask("stop")
        self._server.stdin.close()
        self._server.stdout.close()

    def _ask(self, *words):
        print(json.dumps(words), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())


@contextlib.contextmanager
def running(cores=None, **system_config):
    with contextlib.closing(Cluster(cores, **system_config)) as cluster, cluster.entered():
        yield cluster


def _move_to(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NETWORK):
        raise OSError(ctypes.get_errno(), "cannot change the network namespace")


class _Server:
    def __init__(self, home):
        self.home = home
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        from ray.cluster_utils import Cluster

        self.cluster, self.nodes, self.cores = Cluster(), {}, os.sched_getaffinity(0)

    def start(self, cores, system_config):
        self.add("head", 0, cores, {}, _system_config=system_config)
        return os.getpid(), self.cluster.address

    def add(self, name, cpus, cores, variables, **options):
        before = dict(os.environ)
        os.environ.update(variables)
        os.sched_setaffinity(0, cores or self.cores)  # A node keeps the affinity that it starts with.
        options |= {"include_dashboard": False, "resources": {"TPU": 0}, "object_store_memory": 400 << 20}
        self.nodes[name] = self.cluster.add_node(num_cpus=cpus, **options)
        for variable in variables:
            os.environ.update({variable: before[variable]}) if variable in before else os.environ.pop(variable)
        return self.nodes[name].node_id

    def kill(self, name):
        self.cluster.remove_node(self.nodes.pop(name), allow_graceful=False)

    def actors(self):
        names = {node.node_id: name for name, node in self.nodes.items()}
        living = [each for each in self.cluster.global_state.actor_table(None).values() if each["State"] != "DEAD"]
        return [(names.get(each["Address"]["NodeID"]), each["Pid"]) if each["Pid"] else (None, None) for each in living]

    def stop(self):
        self.cluster.shutdown()
        shutil.rmtree(self.home, ignore_errors=True)


def _serve(home):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = _Server(home)
    try:
        for method, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(getattr(server, method)(*arguments)), file=replies, flush=True)
            if method == "stop":
                return
    finally:
        server.stop()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        sys.exit(_serve(sys.argv[2]))
    if not sys.argv[1:]:
        sys.exit(__doc__)
    with running() as started:
        for node in "ab":
            started.add_node(node, 2)
        sys.exit(subprocess.call(sys.argv[1:]))
