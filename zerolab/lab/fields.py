"""The kinds of value in a lab file. Each takes the spellings that can mean only one thing."""

import ipaddress
import re
import shlex
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from zerolab.lab.cards import card_name
from zerolab.lab.problems import BadValueError
from zerolab.lab.units import (
    format_cpu,
    format_duration,
    format_size,
    parse_cpu,
    parse_duration,
    parse_size,
)
from zerolab.training.contract.values import Count, Text

MAX_NAME_LENGTH = 40
_HOST = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}(?:\.[A-Za-z0-9_-]{1,63})*"
_PORT = r"(?::(?:[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"


def name_like(text: str) -> str:
    better = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return (better if better[:1].isalpha() else f"n{better}")[:MAX_NAME_LENGTH].rstrip("-")


def _name(value: str) -> str:
    if len(value) <= MAX_NAME_LENGTH and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", value):
        return value
    raise BadValueError(
        f"{value!r} cannot be a name in Kubernetes: it takes up to {MAX_NAME_LENGTH} lower-case "
        "letters, digits and hyphens, starting with a letter",
        f"call it {name_like(value)}",
    )


def _address(value: str) -> str:
    try:
        return str(ipaddress.IPv4Address(value))
    except ValueError:
        raise BadValueError(
            f"{value!r} is not an IPv4 address", "write it like 192.0.2.10, with no prefix length"
        ) from None


def _subnet(value: str) -> str:
    try:
        if "/" in value:
            return str(ipaddress.IPv4Network(value, strict=False))
    except ValueError:
        pass
    raise BadValueError(f"{value!r} is not an IPv4 subnet", "write it like 192.0.2.0/24")


def _pci(value: str) -> str:
    if match := re.fullmatch(
        r"(?:(?:0000)?([0-9a-f]{4}:))?([0-9a-f]{2}:[0-9a-f]{2})(\.0)?", value.lower()
    ):
        return f"{match[1] or '0000:'}{match[2]}"
    raise BadValueError(f"{value!r} is not a GPU's PCI address", 'write it like "0000:01:00"')


def _endpoint(value: str) -> str:
    """Also as it is copied from the browser's address bar, or from API examples."""
    url = value if "://" in value else f"https://{value}"
    if not (match := re.fullmatch(rf"(https://{_HOST}{_PORT})((?:/[\w.-]+)*)/?([#?].*)?", url)):
        raise BadValueError(f"{value!r} is not an HTTPS address", "write it like https://pve:8006")
    return match[1] + match[2].removesuffix("/api2/json")


def _proxy(value: str) -> str:
    if "@" in value:
        raise BadValueError(
            "holds a user name or a password, which every node and pod could read",
            "use a proxy that admits the lab's subnet without one",
        )
    url = value if "://" in value else f"http://{value}"
    if not re.fullmatch(rf"https?://{_HOST}{_PORT}/?", url):
        raise BadValueError(f"{value!r} is not an HTTP proxy", "write it like http://proxy:3128")
    return url.rstrip("/")


def _words(value: object) -> object:
    """A command line's arguments, split as a shell would and never expanded."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    try:
        return shlex.split(value)
    except ValueError:
        raise BadValueError("has a quote that is not closed", "close it, or write a list") from None


def _argument(value: str) -> str:
    if "\0" in value:
        raise BadValueError("holds a NUL character, which no program can be given", "remove it")
    return value


def _requirement(value: str) -> str:
    if value.startswith("-"):
        raise BadValueError(
            f"{value} is one of pip's options", "put it in a requirements.txt, and name that file"
        )
    return value


def _version(value: object) -> object:
    return str(int(value)) if isinstance(value, int | float) and value % 1 == 0 else value


def _without_v(value: object) -> object:
    return value.strip().lower().removeprefix("v") if isinstance(value, str) else value


def matching(pattern: str, what: str, example: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise BadValueError(f"{value!r} is not {what}", f"write it like {example}")
        return value

    return AfterValidator(check)


Name = Annotated[str, AfterValidator(_name)]
# As JSON they get their units back, so that a published lab reads as the same lab.
SizeBytes = Annotated[
    int, BeforeValidator(parse_size), PlainSerializer(format_size, when_used="json")
]
CpuMillis = Annotated[
    int, BeforeValidator(parse_cpu), PlainSerializer(format_cpu, when_used="json")
]
Seconds = Annotated[
    int, BeforeValidator(parse_duration), PlainSerializer(format_duration, when_used="json")
]
Address = Annotated[Text, AfterValidator(_address)]
Subnet = Annotated[Text, AfterValidator(_subnet)]
PciAddress = Annotated[Text, AfterValidator(_pci)]
CardName = Annotated[str, BeforeValidator(lambda value: card_name(str(value)))]
Endpoint = Annotated[Text, AfterValidator(_endpoint)]
Proxy = Annotated[Text, AfterValidator(_proxy)]
HostName = Annotated[Text, matching(_HOST, "a host's name or address", "ntp.example.org")]
JumpHost = Annotated[
    Text, matching(rf"(\w[\w.-]*@)?{_HOST}{_PORT}", "an SSH host", "me@gate.example.org:22")
]
Identifier = Annotated[Text, matching(r"[A-Za-z0-9][\w.-]*", "a name in Proxmox", "pve1")]
VmId = Annotated[Count, Field(ge=100, le=999_999_999)]
DriverVersion = Annotated[
    Text,
    matching(r"[0-9]{3}(\.[0-9]+){0,2}", "a driver's branch or version", '580 or "580.95.05"'),
    BeforeValidator(_version),
]
KubernetesVersion = Annotated[
    Text,
    matching(r"1\.[0-9]{1,3}(\.(0|[1-9][0-9]{0,2}))?", "a Kubernetes version", "1.36 or 1.36.8"),
    BeforeValidator(_without_v),
]
Arguments = Annotated[list[Annotated[str, AfterValidator(_argument)]], BeforeValidator(_words)]
Requirements = Annotated[
    list[Annotated[Text, AfterValidator(_requirement)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


def name_with(run: str, ending: str) -> str:
    """Of a job that belongs to a run. It is no longer than a run's own name may be."""
    return f"{run[: MAX_NAME_LENGTH - len(ending) - 1].rstrip('-')}-{ending}"
