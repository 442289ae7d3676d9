"""zerolab tools"""

import shlex

from zerolab.cli.output import err


def install() -> None:
    """Put Pulumi, its Kubernetes provider and KubeRay's CRDs in the cache."""
    from zerolab.tools import pulumi

    pulumi.install()
    err.print('Pulumi is ready. To use it in this shell: eval "$(zerolab tools env)"')


def env() -> None:
    """Print the shell settings with which `pulumi` finds those programs and this Python."""
    from zerolab.tools import pulumi

    for name, value in pulumi.environment().items():
        print(f"export {name}={shlex.quote(value)}")
