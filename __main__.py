"""The Pulumi program. The lab itself is in stacks/Pulumi.<stack>.yaml."""

import pulumi

from zerolab.components.config import checked_plan
from zerolab.components.lab import declare_lab

stack, plan = checked_plan()
for name, value in declare_lab(stack, plan).items():
    pulumi.export(name, value)
