"""ONNX Runtime's answers, which tests take for the truth.

Its old releases lack operators and have bugs. So where the tests run with one, `ORACLE_PYTHON`
names an interpreter that has a current release, and this file runs there as a server.
"""

import os
import pickle
import subprocess
import sys
from functools import cache

import onnxruntime


def reference(proto, feeds):
    if not os.environ.get("ORACLE_PYTHON"):
        return _answer(proto.SerializeToString(), feeds)
    _send((proto.SerializeToString(), feeds), _server().stdin)
    if isinstance(answer := pickle.load(_server().stdout), Exception):
        raise answer
    return answer


def _answer(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


@cache
def _server():
    command = [os.environ["ORACLE_PYTHON"], "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


if __name__ == "__main__":
    while sys.stdin.buffer.peek():
        try:
            _send(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        except Exception as error:
            _send(error, sys.stdout.buffer)
