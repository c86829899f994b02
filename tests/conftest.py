import os
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

from kilnc import target

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

X86_LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KILNC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("KILNC_NUM_THREADS", None)


@pytest.fixture(params=[*X86_LEVELS, "portable"])
def level(request, monkeypatch):
    """The name of each target. Where AVX-512 cannot run, its schedules and its 16-lane IR still
    do: LLVM splits the vectors for the instructions that this machine has."""
    described = target.find_target(request.param)
    if described.missing_features():
        host = target.find_target()
        stand_in = replace(
            described, architecture=host.architecture, cpu=host.cpu, features=host.features
        )
        levels = [stand_in if one.name == stand_in.name else one for one in target.LEVELS]
        # The real levels come first, so that "host" still means what it did.
        monkeypatch.setattr(target, "LEVELS", sorted(levels, key=lambda one: one is stand_in))
    return request.param
