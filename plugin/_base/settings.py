"""The WEFT_* environment variables. Letter case and spaces around a value do not matter, and empty means unset."""

import difflib
import os
import re
import warnings
from collections.abc import Callable, Collection

from weft_attn._base.limits import MAX_SPLITS

_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}

# Kubernetes tells a pod of each Service through variables. One named weft-metrics even sets WEFT_METRICS_PORT.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)")


def choice(name: str, values: Collection[str], default: str) -> str:
    value = _read(name) or default
    if value not in values:
        raise _bad_value(name, f"one of {', '.join(values)}")
    return value


def flag(name: str, default: bool) -> bool:
    return _TRUTH[choice(name, _TRUTH, "1" if default else "0")]


def tier() -> str:
    return choice("WEFT_TIER", ("auto", "portable"), "auto")


def num_splits() -> int | None:
    return _integer("WEFT_NUM_SPLITS", 1, MAX_SPLITS)


def shared_prefix() -> bool:
    return flag("WEFT_SHARED_PREFIX", True)


def batch_invariant() -> bool:
    """For the hosts' attention layers. A direct call goes by its own option."""
    return flag("WEFT_BATCH_INVARIANT" if _read("WEFT_BATCH_INVARIANT") else "VLLM_BATCH_INVARIANT", False)


def verify_period() -> int:
    """One call in so many is checked against the reference. With 0, none is."""
    return _integer("WEFT_VERIFY", 0, 10**9) or 0


def metrics_ports() -> range:
    """One port, or several for the workers of one machine. It is empty if the exporter is off."""
    name = "WEFT_METRICS_PORT"
    if not (value := _read(name)) or _is_service_link(name):
        return range(0)
    ends = re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", value)
    first, last = (int(ends[1]), int(ends[2] or ends[1])) if ends else (0, 0)
    if not 1 <= first <= last <= 65535:
        raise _bad_value(name, "a port from 1 to 65535, or a range such as 9500-9507")
    return range(first, last + 1)


def metrics_host() -> str:
    host = _read("WEFT_METRICS_HOST") or "127.0.0.1"
    if not re.fullmatch(r"[\w.-]+|[\da-f]*:[\da-f]*:[\w:.%]*", host):
        raise _bad_value("WEFT_METRICS_HOST", "a host name or an IP address, with no port or brackets")
    return host


SETTINGS: dict[str, Callable[[], object]] = {
    "WEFT_ALLOW_UNTESTED": lambda: flag("WEFT_ALLOW_UNTESTED", False),
    "WEFT_BATCH_INVARIANT": batch_invariant,
    "WEFT_CHECK": lambda: flag("WEFT_CHECK", False),
    "WEFT_INDEXER": lambda: flag("WEFT_INDEXER", False),
    "WEFT_METRICS": lambda: flag("WEFT_METRICS", True),
    "WEFT_METRICS_HOST": metrics_host,
    "WEFT_METRICS_PORT": metrics_ports,
    "WEFT_NUM_SPLITS": num_splits,
    "WEFT_SHARED_PREFIX": shared_prefix,
    "WEFT_TIER": tier,
    "WEFT_VERIFY": verify_period,
}


def check_settings() -> None:
    """Warn of names that are no setting, and raise ValueError for a bad value. Integrations call it at start-up."""
    for name, nearest in unknown_settings().items():
        warnings.warn(f"{name!r} is not a setting of Weft, and has no effect. The nearest is {nearest}.", stacklevel=1)
    for read in SETTINGS.values():
        read()


def unknown_settings() -> dict[str, str]:
    """The variables that look like settings but are none, each with the setting that it is most like."""
    return {
        name: difflib.get_close_matches(name.upper(), SETTINGS, n=1, cutoff=0)[0]
        for name in sorted(os.environ)
        if re.match(r"\W*WEFT_", name, re.IGNORECASE) and name not in SETTINGS and not _is_service_link(name)
    }


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _integer(name: str, lowest: int, highest: int) -> int | None:
    if not (value := _read(name)):
        return None
    if not (value.isdecimal() and lowest <= int(value) <= highest):
        raise _bad_value(name, f"a whole number from {lowest} to {highest}")
    return int(value)


def _is_service_link(name: str) -> bool:
    return _SERVICE_LINK.match(f"{name}={os.environ.get(name)}") is not None


def _bad_value(name: str, expected: str) -> ValueError:
    return ValueError(f"{name} must be {expected}; got {os.environ[name]!r}")
