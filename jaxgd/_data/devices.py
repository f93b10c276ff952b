"""All that jaxgd asks about its hardware. The tests replace these to imitate a GPU.

Call them through the module, so that a replacement is seen.
"""

from typing import Any

import jax

Device = Any  # `jax.Device`, which type checkers do not take for a type


def platform_of(device: Device) -> str:
    return device.platform


def host() -> Device | None:
    """The CPU, unless JAX was started without that backend."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def memory_of(device: Device) -> int | None:
    """The bytes that JAX may use there. A CPU does not say."""
    return (device.memory_stats() or {}).get("bytes_limit")


def default() -> Device:
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def default_platform() -> str:
    return platform_of(default())


def best_platform() -> str:
    """That of any accelerator, whatever the default device is."""
    return platform_of(jax.local_devices()[0])


def is_on_host(array: jax.Array) -> bool:
    return all(platform_of(device) == "cpu" for device in array.devices())
