#!/bin/bash
# Submit with: sbatch yaml_examples/forecast.slurm yaml_examples/experiment_b.yaml
#SBATCH --job-name=forecast
#SBATCH --ntasks=8
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=500M
#SBATCH --time=00:30:00
#SBATCH --requeue

# Load your MPI module and activate your environment here.
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# With -r, a job that was stopped or requeued continues from the cache.
srun cobaya-run -r "$1"
