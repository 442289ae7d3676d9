"""Jobs on a lab: RayJobs, the queue, and nodes in maintenance."""
