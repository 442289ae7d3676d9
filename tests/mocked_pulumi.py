"""The Pulumi program with the real SDKs and Pulumi's mocks."""

import json
import runpy

import pulumi
from labs import ROOT, write_stack

_OUTPUTS = {
    "NodeStep": {"output": "machine-id\n", "host_key": "ssh-ed25519 AAAA"},
    "Identity": {"owner": "0123", "private_key": "key", "public_key": "ssh-ed25519 BBBB"},
    "VmLegacy": {"networkDevices": [{"macAddress": "BC:24:11:00:00:01"}]},
    "VmSeal": {"refusal": ""},
}


class Recorder(dict, pulumi.runtime.Mocks):
    """The inputs of what was declared, by kind and name. `options` has the rest."""

    def __init__(self):
        self.options = {}

    def new_resource(self, args):
        kind = args.typ.rpartition(":")[2]
        self[kind, args.name] = args.inputs
        return args.name, {**args.inputs, **_OUTPUTS.get(kind, {})}

    def call(self, args):
        raise AssertionError(args.token)

    def of(self, kind):
        return {name: inputs for (its_kind, name), inputs in self.items() if its_kind == kind}

    def _note_options(self, args):
        self.options[args.type_.rpartition(":")[2], args.name] = args.opts
        self.options[args.resource] = args.name

    def waits_for(self, kind, name):
        """The names that it was given in `depends_on`."""
        return [self.options[resource] for resource in self.options[kind, name].depends_on or []]

    def run(self, folder, lab, given=None):
        """`folder` must be the current one. `given` is the lab as Pulumi has it."""
        write_stack(folder, lab)

        @pulumi.runtime.test
        def program():
            pulumi.runtime.register_stack_transformation(self._note_options)
            runpy.run_path(str(ROOT / "__main__.py"))

        pulumi.runtime.settings.set_root_resource(None)
        pulumi.runtime.set_mocks(self, "zerolab", "lab")
        pulumi.runtime.set_all_config({"zerolab:lab": json.dumps(given or lab)})
        program()
        return self
