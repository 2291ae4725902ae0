import numpy as np
import pytest

from bitmill import golden, qonnx
from support.onnx_graphs import execute


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


@pytest.fixture
def same(path):
    """Import a graph, and require the executor's outputs on inputs that include many ties."""

    def compare(graph, *outputs, atol=0, **options):
        model, report = qonnx.load_with_report(graph.save(path, *outputs, **options))
        x = (graph.random.normal(0, 1, (6, *graph.shape[1:])) * 16).round().astype("f4") / 16
        ours = golden.Engine(model)(x)
        for a, b in zip(ours if len(outputs) > 1 else [ours], execute(path, x), strict=True):
            assert a.shape == b.shape and len(np.unique(b)) > 1
            np.testing.assert_allclose(a, b, rtol=0, atol=atol)
        assert report.exact and report.codes
        return model

    return compare
