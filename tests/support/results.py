"""Made-up results, for the tests of what reads them."""

import numpy as np

from allreduce_bench.results.rates import fill_rates
from allreduce_bench.results.rows import CollectiveRow, LinkRow, TrainingRow
from allreduce_bench.results.writing import CsvFile

SIZES = [4 << shift for shift in range(25)]


def collective_row(size=1024, time_us=10.0, **changes):
    settings = {
        **{"run_id": "r1", "backend": "mpi", "device": "cpu", "np": 2, "hosts": 1, "status": "ok"},
        **{"collective": "allreduce", "dtype": "float32", "op": "sum", "in_place": False},
        **{"fusion": "none", "tensors": 1, "timing": "isolated", "time_mean_us": time_us},
    }
    row = CollectiveRow(size_bytes=size, time_us=time_us, **settings | changes)
    fill_rates(row)
    return row


def sweep(latency_us=2.0, gb_s=4.0, factor=1.0, **changes):
    times = [factor * (latency_us + size / gb_s / 1e3) for size in SIZES]
    return [collective_row(size, time, **changes) for size, time in zip(SIZES, times, strict=True)]


def noisy_launches(random, launches=7, slowdown=1.0, **changes):
    """10% noise per launch, shared by its sizes, and 3% per size."""
    rows = []
    for _ in range(launches):
        run_id = f"r{random.integers(1 << 40)}"
        shared = slowdown * np.exp(random.normal(0, 0.1))
        times = (2 + np.array(SIZES) / 4e3) * shared * np.exp(random.normal(0, 0.03, len(SIZES)))
        rows += [
            collective_row(size, time, run_id=run_id, **changes)
            for size, time in zip(SIZES, times.tolist(), strict=True)
        ]
    return rows


def training_row(workers=2, img_sec=50.0, **changes):
    settings = {
        **{"run_id": "r1", "backend": "cpu", "np": workers, "hosts": 1, "status": "ok"},
        **{"model": "ResNet50", "strategy": "allreduce", "batch_size": 32, "img_sec_1p96sd": 2.0},
    }
    figures = {"img_sec": img_sec, "total_img_sec": img_sec * workers, "step_ms": 32e3 / img_sec}
    return TrainingRow(workers=workers, **figures, **settings | changes)


def link_rows(names, rate=lambda a, b: 10.0):
    return [
        LinkRow(run_id="r1", src=a, dst=b, size_bytes=1 << 23, latency_us=5.0, gb_s=rate(a, b))
        for a in names
        for b in names
        if a != b
    ]


def save(path, rows):
    CsvFile(path, type(rows[0])).append(rows)
    return path
