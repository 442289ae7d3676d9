"""Certificate files that a lab file names."""

import re
import ssl
from pathlib import Path

from zerolab.lab.problems import BadValueError, Problem
from zerolab.lab.schema import Lab
from zerolab.lab.stack import Stack

MAX_BYTES = 512 * 2**10
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")
_CONVERT = "give a PEM file; `openssl x509 -inform der -in FILE -out ca.pem` converts a binary one"


def read_certificates(file: Path) -> str:
    """The certificates alone, so that a private key in the same file goes nowhere."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadValueError(f"{file}: {error.strerror}", "correct the path") from None
    if len(content) > MAX_BYTES:
        raise BadValueError(f"{file} is over 512 KiB", "give only the authority's own certificate")
    lines = (line.strip() for block in _PEM.findall(content) for line in block.splitlines())
    text = "".join(f"{line.decode()}\n" for line in lines if line)
    try:
        ssl.create_default_context(cadata=text or "none")
    except ssl.SSLError:
        raise BadValueError(f"{file} holds no readable PEM certificate", _CONVERT) from None
    return text


def read_private_ca(lab: Lab, stack: Stack) -> tuple[str, list[Problem]]:
    if not lab.network.ca_file:
        return "", []
    try:
        return read_certificates(stack.local_path(lab.network.ca_file)), []
    except BadValueError as error:
        return "", [Problem("network.ca_file", str(error), error.fix)]
