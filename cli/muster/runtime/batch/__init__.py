"""What Slurm, PBS, LSF, Grid Engine and Kubernetes say of an allocation."""
