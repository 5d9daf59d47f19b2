"""Prints the address of a Ray cluster of two nodes with a CPU each, and keeps it until its input ends."""

import sys

from stapes.cluster.connection import private_ray

with private_ray():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node)
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
