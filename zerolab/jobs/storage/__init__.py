"""Files on /shared or on this computer, and putting a job's inputs there."""
