"""Starts a job's processes on Ray: ranks, a user's script or a model server."""
