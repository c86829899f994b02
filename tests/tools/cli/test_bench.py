"""`kilnc bench`."""

import json

import pytest

from kilnc.measure import throughput
from tests.support.commands import kilnc as kilnc


def test_bench_reports_latency_error_and_ratio(kilnc):
    line = "bench m.onnx --shape input_ids=1x9 --vs OnnxRuntime --rounds 1"
    ours, theirs = json.loads(kilnc(f"{line} --json"))["runtimes"]
    assert ours["error"] < 1e-4
    assert theirs["kilnc_speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
    assert "as fast" in kilnc(line)
    assert "above 1e-20" in kilnc(f"{line} --tolerance 1e-20", status=1)


def test_bench_under_load_reports_throughput_and_the_tail(kilnc, monkeypatch):
    monkeypatch.setattr(throughput, "_ROUND_SECONDS", 0.01)
    line = "bench m.onnx --shape input_ids=1x9 --vs onnxruntime,openvino --callers 3 --rounds 1"
    report = json.loads(kilnc(f"{line} --json"))
    assert report["passed"] and report["callers"] == 3
    ours, *peers = report["runtimes"]
    for peer in peers:
        assert peer["p99_seconds"] >= peer["seconds"] > 0 and (peer["error"] or 0) < 1e-4
        ratio = ours["calls_per_second"] / peer["calls_per_second"]
        assert peer["kilnc_speedup"] == pytest.approx(ratio)
    assert "99th percentile" in kilnc(line)
    assert "--callers" in kilnc("bench m.onnx --callers 0", status=2)


def test_a_model_for_a_gpu_is_benchmarked_and_profiled(kilnc):
    options = "--shape input_ids=1x6 --target cuda-emulated --json"
    assert json.loads(kilnc(f"bench m.onnx --vs torch --rounds 1 {options}"))["passed"]
    report = json.loads(kilnc(f"inspect m.onnx --profile {options}"))
    assert all(kernel["seconds"] > 0 < kernel["of_roofline"] for kernel in report["kernels"])
