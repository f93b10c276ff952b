"""Work in other threads, which need a copy of JAX's settings."""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxgd._staging.settings import lenient


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def with_present_settings() -> Callable[..., Any]:
    """Calls a function, in any thread, with this one's settings for tracing and placement."""
    settings: list[Any] = [
        jax.enable_x64,
        jax.default_device,
        jax.default_matmul_precision,
        jax.default_prng_impl,
        jax.threefry_partitionable,
    ]
    values, mesh = [setting.value for setting in settings], jax.sharding.get_mesh()

    def call(function: Callable[..., Any], *args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(settings, values):
                stack.enter_context(setting(value))
            stack.enter_context(contextlib.nullcontext() if mesh.empty else jax.set_mesh(mesh))
            stack.enter_context(lenient())
            return function(*args)

    return call


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> list[Any]:
    with concurrent.futures.ThreadPoolExecutor(threads, "jaxgd") as pool:
        return list(pool.map(functools.partial(with_present_settings(), function), items))


def compiling(lowered: jax.stages.Lowered) -> threading.Thread:
    def finish() -> None:
        with contextlib.suppress(Exception):  # the call itself will raise it
            lowered.compile()

    thread = threading.Thread(target=with_present_settings(), args=(finish,), name="jaxgd-compiler")
    thread.start()
    return thread
