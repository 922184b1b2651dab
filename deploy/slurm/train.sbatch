#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --output=%x-%j.out
# If the script has a handler that saves on SIGUSR1, remove one # from the next line. Each rank
# then gets that signal once, two minutes before the time limit.
##SBATCH --signal=USR1@120

muster run --max-restarts 2 --report "report-$SLURM_JOB_ID.html" train.py
