"""Real custom ops, from onnxruntime-extensions, that act on a store and log what they see."""

from pathlib import Path

import numpy as np
from onnxruntime_extensions import PyCustomOpDef, onnx_op

CONFIG = Path(__file__).with_name("effect_ops.toml")

FLOAT, INT, TEXT = PyCustomOpDef.dt_float, PyCustomOpDef.dt_int64, PyCustomOpDef.dt_string


class World:
    def __init__(self):
        self.reset()

    def reset(self):
        self.store = {}
        self.log = []

    def put(self, resource, x):
        """No two writes commute, so any misorder changes what is stored."""
        self.store[resource] = (self.get(resource) * 3 + float(np.sum(x)) + 1) % 101

    def get(self, resource):
        return self.store.get(resource, 0.0)

    def shuffle(self, x):
        self.log.append(dict(self.store))
        for resource in ("a", "b", 1, 2):
            self.put(resource, x)


world = World()


def _pair(number):
    return np.full(2, number, np.float32)


@onnx_op(op_type="Put", inputs=[FLOAT], outputs=[FLOAT], attrs={"resource": TEXT})
def put(x, resource):
    world.put(resource, x)
    return x


@onnx_op(op_type="Store", inputs=[FLOAT], outputs=[], attrs={"resource": TEXT})
def store(x, resource):
    world.put(resource, x)
    return ()


@onnx_op(op_type="Get", inputs=[], outputs=[FLOAT], attrs={"resource": TEXT})
def get(resource):
    return _pair(world.get(resource))


@onnx_op(op_type="Tick", inputs=[], outputs=[FLOAT], attrs={"resource": TEXT})
def tick(resource):
    world.put(resource, 7)
    return _pair(7)


@onnx_op(op_type="PutAt", inputs=[INT, FLOAT], outputs=[FLOAT])
def put_at(handle, x):
    world.put(int(handle), x)
    return x


@onnx_op(op_type="GetAt", inputs=[INT], outputs=[FLOAT])
def get_at(handle):
    return _pair(world.get(int(handle)))


@onnx_op(op_type="Log", inputs=[FLOAT], outputs=[FLOAT])
def log(x):
    world.log.append(x.tolist())
    return x


@onnx_op(op_type="Mystery", inputs=[FLOAT], outputs=[FLOAT])
def mystery(x):
    world.shuffle(x)
    return x


@onnx_op(op_type="Cube", inputs=[FLOAT], outputs=[FLOAT])
def cube(x):
    return x**3
