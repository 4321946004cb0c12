"""Starts a Ray node for each line of its input. The nodes end with it."""

import json
import os
import signal
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
for line in sys.stdin:
    env, options = json.loads(line)
    os.environ.update(env)
    cluster.add_node(**options)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for name in env:
        del os.environ[name]
    print(cluster.address, flush=True)
os._exit(0)  # The kernel ends the nodes at once, where Ray's own clean-up may hang.
