"""Builds the optional C extension. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("allreduce_bench/native")

setup(
    ext_modules=[
        Extension(
            "allreduce_bench.native._native",
            sources=sorted(map(str, FOLDER.glob("*.c"))),
            depends=sorted(map(str, FOLDER.glob("*.h"))),
            extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
