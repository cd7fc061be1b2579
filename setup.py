"""Builds the optional C extension. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

FOLDER = "allreduce_bench/native"

setup(
    ext_modules=[
        Extension(
            "allreduce_bench.native._native",
            sources=[
                f"{FOLDER}/{name}.c" for name in ("module", "timing", "check", "reduce", "shm")
            ],
            depends=[f"{FOLDER}/native.h"],
            extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
