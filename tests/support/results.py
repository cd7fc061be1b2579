"""Made-up results, for the tests of what reads them."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import numpy as np

from allreduce_bench.results.formulas import fill_rates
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


def dated(rows, day, minutes_apart=1):
    """Return the rows as launches that follow each other from 02:00 on a day, counted from 0."""
    start = datetime(2026, 3, 1, 2, tzinfo=timezone.utc) + timedelta(days=day)
    times = {
        run_id: (start + timedelta(minutes=place * minutes_apart)).isoformat()
        for place, run_id in enumerate(dict.fromkeys(row.run_id for row in rows))
    }
    return [replace(row, timestamp=times[row.run_id]) for row in rows]


def links_night(day, names="abcd", slow=None, **changes):
    """Return one run of links, in which the host named `slow` has 30% of the others' rate."""
    rows = link_rows(names, lambda *ends: 3.0 if slow in ends else 10.0)
    return dated([replace(row, **{"run_id": f"r{day}"} | changes) for row in rows], day)


def save(path, rows):
    CsvFile(path, type(rows[0])).append(rows)
    return path
