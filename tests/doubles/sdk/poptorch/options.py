import enum

OutputMode = enum.Enum("OutputMode", "Final EveryN All Sum", module=__name__)


class _Training:
    gradient_accumulation = 1

    def gradientAccumulation(self, count):
        self.gradient_accumulation = count


class Options:
    def __init__(self):
        self.replication_factor = 1
        self.device_iterations = 1
        self.broadcast_buffers = True
        self.random_seed = None
        self.anchored_tensors = {}
        self.Training = _Training()

    def _set(self, **options):
        vars(self).update(options)
        return self

    def useIpuModel(self, use_model):
        return self

    def replicationFactor(self, count):
        return self._set(replication_factor=count)

    def deviceIterations(self, count):
        return self._set(device_iterations=count)

    def broadcastBuffers(self, broadcast=True):
        return self._set(broadcast_buffers=broadcast)

    def randomSeed(self, seed):
        return self._set(random_seed=seed)

    def anchorTensor(self, short_name, long_name, output_mode=None, output_return_period=1):
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, period]
