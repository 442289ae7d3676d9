"""A Ray Serve replica takes Ray's own calls on every interface, and has no setting for that.

With `--here` those calls need no token, and the node's address is loopback.
"""

import ray


def bind_to_node_address() -> None:
    from ray.serve._private import replica

    add_port, address = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{address}:0")
