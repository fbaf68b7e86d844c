"""The driver's connection to a Ray cluster. This module can be imported without Ray."""

from __future__ import annotations

import copy
import socket
import time
from typing import Any

from tunefork._errors import MissingExtraError, OptionError, TuneError

_PATIENCE_SECONDS = 3.0
_HOW_TO_START = 'Start one with `ray start --head`, or run on this machine with address="local".'

_ours: tuple[object, ...] | None = None
"""The arguments of the connection, if we made it."""


class ClusterError(TuneError, ConnectionError):
    """There is no cluster at the address that admits this driver."""


def connect(address: str, runtime_env: dict[str, Any], options: dict[str, Any]) -> None:
    """A connection that the script has made with Ray itself is used as it is."""
    global _ours
    try:
        import ray
    except ImportError:
        raise MissingExtraError.of(f"Running on a cluster ({address!r})", "ray", "ray") from None
    if _ours != (address, runtime_env, options):
        disconnect()
    if ray.is_initialized():
        if not _ours and (runtime_env.keys() - {"env_vars"}):
            raise OptionError(
                "Ray is connected already, so runtime_env can't take effect. Give it to ray.init instead."
            )
        return
    if "://" in address:
        raise OptionError(
            f"The address {address!r} is for a client outside the cluster, but the driver must be on a node: it "
            'shares storage with the trials. Run the script there, or with `ray job submit`, with address="auto".'
        )
    _refuse_if_silent(address)
    try:
        ray.init(address, runtime_env=copy.deepcopy(runtime_env) or None, **options)
    except BaseException as error:
        ray.shutdown()
        if isinstance(error, ray.exceptions.AuthenticationError):
            raise ClusterError(f"The Ray cluster at {address!r} did not admit this driver. {error}") from None
        if isinstance(error, ConnectionError):
            raise ClusterError(f"No Ray cluster was found at {address!r}: {error} {_HOW_TO_START}") from None
        if isinstance(error, (ValueError, TypeError, RuntimeError, ray.exceptions.RuntimeEnvSetupError)):
            raise OptionError(f"Ray refused to connect to {address!r}: {error}") from None
        raise
    _ours = address, runtime_env, options


def disconnect() -> None:
    global _ours
    if _ours:
        import ray

        _ours = None
        ray.shutdown()


def totals() -> dict[str, float]:
    import ray

    return dict(ray.cluster_resources())


def _refuse_if_silent(address: str) -> None:
    """Ray would go on trying for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise OptionError(
            f'The address {address!r} must be "auto", "local", or the head node\'s "host:port".'
        )
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _PATIENCE_SECONDS).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"No Ray cluster answers at {address!r}: {error}. {_HOW_TO_START}"
                ) from None
            time.sleep(0.2)
        else:
            return
