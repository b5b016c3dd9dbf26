import collections
import contextlib

ReplicaGrouping = collections.namedtuple("ReplicaGrouping", "group_size num_groups")

open_graphs = []


class Graph:
    def __init__(self, ir):
        self.ir = ir
        self.variables = ()
        self.program = []  # functions of a dict of values, by tensor or stream

    def __enter__(self):
        open_graphs.append(self)
        return self

    def __exit__(self, *exception):
        open_graphs.pop()


class Ir:
    def __init__(self, replication=1):
        self.replication_factor = replication
        self.main_graph = Graph(self)
        self._has_read_only_memmap = False

    def replica_grouping(self, group_size=None):
        size = group_size or self.replication_factor
        return ReplicaGrouping(size, self.replication_factor // size)


class Stream:
    def __init__(self, shape, dtype, name=None):
        self.shape, self.dtype, self.name = tuple(shape), dtype, name


h2d_stream = d2h_stream = Stream
in_sequence = contextlib.nullcontext
