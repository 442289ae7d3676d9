"""Runs every check, and goes on past those that fail."""

import shlex
from collections.abc import Callable
from dataclasses import replace

from zerolab.checks import Check
from zerolab.doctor import changes, devices, hosts, privileges, storage, vms
from zerolab.doctor.case import Case, Findings
from zerolab.doctor.survey import Survey
from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.certificates import read_certificates
from zerolab.lab.problems import BadValueError
from zerolab.lab.schema import Proxmox
from zerolab.lab.stack import Stack
from zerolab.plan.cluster.vms import labels
from zerolab.plan.planner import Plan
from zerolab.proxmox import ProxmoxApi, RefusedError, UntrustedError, clean_token

_CHECKS: dict[str, Callable[[Case], Findings]] = {
    "version": hosts.check_version,
    "hosts": hosts.check_hosts,
    "privileges": privileges.check_privileges,
    "storage": storage.check_storage,
    "image": storage.check_image,
    "bridge": hosts.check_bridge,
    "addresses": vms.check_addresses,
    "vm-ids": vms.check_ids,
    "memory": hosts.check_memory,
    "cores": hosts.check_cores,
    "iommu": devices.check_iommu,
    "cpu-type": devices.check_cpu_type,
    "gpus": devices.check_gpus,
    "changes": changes.check_changes,
}


def proxmox_ca(settings: Proxmox, stack: Stack) -> str:
    try:
        return read_certificates(stack.local_path(settings.ca_file)) if settings.ca_file else ""
    except BadValueError as error:
        raise UsageError(f"proxmox.ca_file: {error}", error.fix) from None


def open_survey(settings: Proxmox, stack: Stack, token: str | None) -> Survey:
    ca = proxmox_ca(settings, stack)
    return Survey(ProxmoxApi(settings.endpoint, clean_token(token), ca, settings.insecure))


def examine(stack: Stack, plan: Plan, survey: Survey, public_key: str | None = None) -> list[Check]:
    try:
        survey.get("/version")
    except ZerolabError as error:
        name = "certificate" if isinstance(error, UntrustedError) else "connection"
        return [Check.of_error(name, error)]
    case = Case(plan, labels(plan.nodes, stack.name), survey, public_key)
    found = (_run(name, check, case) for name, check in _CHECKS.items())
    return [_certificate(stack, survey.api), *(check for checks in found for check in checks)]


def _run(name: str, check: Callable[[Case], Findings], case: Case) -> list[Check]:
    found: list[Check] = []
    try:
        found.extend(Check(name, *finding) for finding in check(case))
    except ZerolabError as error:
        if isinstance(error, RefusedError) and error.status == 403:
            found.append(Check(name, "unknown", error.message, "grant the missing privileges"))
        else:
            found.append(Check.of_error(name, error))
    return list(dict.fromkeys(check for check in found if check.status != "ok")) or found


def _certificate(stack: Stack, api: ProxmoxApi) -> Check:
    if api.insecure:
        fix = "set proxmox.ca_file in its place"
        return Check("certificate", "warning", "proxmox.insecure turns the check off", fix)
    try:
        # The provider takes no file, and trusts what its environment does.
        if api.ca:
            replace(api, ca="").get("/version")
    except UntrustedError:
        return Check(
            "certificate",
            "failed",
            "proxmox.ca_file vouches for it, but Pulumi's provider does not read that file",
            f'in the shell that runs Pulumi: eval "$(zerolab tools env {shlex.quote(stack.name)})"',
        )
    except ZerolabError as error:
        return Check.of_error("certificate", error)
    return Check("certificate", "ok", f"{api.endpoint} is trusted")
