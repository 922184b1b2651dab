#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --output=%x-%j.out
# Each rank gets SIGUSR1 once, two minutes before the time limit.
#SBATCH --signal=USR1@120

muster run --max-restarts 2 --report "report-$SLURM_JOB_ID.html" train.py
