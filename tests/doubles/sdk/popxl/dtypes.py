import numpy as np


class dtype:
    def __init__(self, numpy):
        self._numpy = numpy

    def as_numpy(self):
        """As in PopXL, a scalar type and not a np.dtype, except for float8."""
        return self._numpy


float16, float32, int8, int32, uint8 = map(
    dtype, (np.float16, np.float32, np.int8, np.int32, np.uint8)
)
float8_143 = dtype(np.dtype([("float8_143", "u1")]))
float8_152 = dtype(np.dtype([("float8_152", "u1")]))


def of(array):
    narrowed = {"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype)
    known = (float16, float32, int8, int32, uint8, float8_143, float8_152)
    return next(each for each in known if np.dtype(each.as_numpy()) == narrowed)
