"""From options, flags and job files to a job's spec."""
