from dataclasses import replace

from allreduce_bench.backends import registry
from allreduce_bench.errors import BadInput
from tests.support.threads import on_threads


def test_a_framework_that_does_not_load_is_a_reason_and_its_backend_is_not_imported(monkeypatch):
    def fail():
        raise BadInput("PyTorch does not load")

    changes = {"path": "absent:Backend", "why_not_installed": lambda: None, "load_framework": fail}
    broken = replace(registry.BACKENDS["torch-gloo"], **changes)
    monkeypatch.setitem(registry.BACKENDS, "torch-gloo", broken)
    reasons = on_threads(2, lambda world: registry.why_unavailable("torch-gloo", world))
    assert reasons == ["PyTorch does not load"] * 2
