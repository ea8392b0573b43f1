"""Decides on which NUMA nodes a rank's threads run.

Threads are bound to all of a node's CPUs, and never to single cores. The operating system can then still keep them
apart from the threads of other processes, and from each other's SMT siblings.
"""

from collections import Counter
from collections.abc import Sequence

from engine.program.backend import NodeThreads
from engine.worker.topology import NumaNode


def place_threads(
    nodes: Sequence[NumaNode], num_threads: int, local_rank: int, ranks_on_host: int
) -> tuple[NodeThreads, ...]:
    """Returns the threads that one of a host's ranks runs on each node, or nothing if they need no binding."""
    if len(nodes) < 2:
        return ()
    cores_by_node = _cores_of_rank(nodes, local_rank, ranks_on_host)
    if len(cores_by_node) == 1 or num_threads > max(cores_by_node.values()):
        return _spread(num_threads, cores_by_node)

    # The threads would fit on one node. Only the operating system knows which one other processes leave idle.
    if len(cores_by_node) == len(nodes):
        return ()
    cpus = tuple(cpu for node in cores_by_node for cpu in node.cpus)
    return (NodeThreads(num_threads, cpus, node=None),)


def _cores_of_rank(nodes: Sequence[NumaNode], local_rank: int, ranks_on_host: int) -> Counter[NumaNode]:
    """Gives each rank an equal run of the host's cores, in node order, so that it spans as few nodes as possible."""
    node_of_core = [node for node in nodes for _ in range(node.num_cores)]
    start = local_rank * len(node_of_core) // ranks_on_host
    stop = (local_rank + 1) * len(node_of_core) // ranks_on_host
    return Counter(node_of_core[start : max(stop, start + 1)])


def _spread(num_threads: int, cores_by_node: Counter[NumaNode]) -> tuple[NodeThreads, ...]:
    """Divides the threads among the nodes in proportion to their cores. A node that gets none is left out."""
    shares = []
    cores_so_far = threads_so_far = 0
    for node, num_cores in cores_by_node.items():
        cores_so_far += num_cores
        threads_on_node = num_threads * cores_so_far // cores_by_node.total() - threads_so_far
        threads_so_far += threads_on_node
        if threads_on_node:
            shares.append(NodeThreads(threads_on_node, node.cpus, node.id))
    return tuple(shares)
