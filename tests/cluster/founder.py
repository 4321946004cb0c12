"""Starts or forgets a Ray node for each line of its input. The nodes end with it."""

import json
import os
import signal
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
nodes = {}
for line in sys.stdin:
    match json.loads(line):
        case ["add", name, env, options]:
            os.environ.update(env)
            nodes[name] = cluster.add_node(**options)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for variable in env:
                del os.environ[variable]
        case ["forget", names]:
            cluster.worker_nodes -= {nodes.pop(name) for name in names}
            cluster.wait_for_nodes(timeout=120)
    print(cluster.address, flush=True)
os._exit(0)  # The kernel ends the nodes at once, where Ray's own clean-up may hang.
