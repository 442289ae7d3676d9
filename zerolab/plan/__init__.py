"""Pure arithmetic: from a lab to machines, a quota, pods and ZeRO configs."""
