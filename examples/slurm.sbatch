#!/bin/sh
# An elastic job on Slurm. The arguments are those of `aiocoll run`, and the program needs a checkpoint:
#
#   nohup aiocoll store --host 0.0.0.0 &    # once, on the machine from which you submit; or set STORE=host:port
#   sbatch --array=1-8 examples/slurm.sbatch -n 4 examples/elastic_training.py --checkpoint runs/first
#
# Each node is a job of its own in an array. Slurm requeues one that fails or is pre-empted, and leaves the rest alone.
# Add what your site needs, such as --partition, --time and --gpus-per-node.
#SBATCH --job-name=train
#SBATCH --array=1-3
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append

exec aiocoll run --store "${STORE:-$SLURM_SUBMIT_HOST:29500}" --job "${AIOCOLL_JOB:-slurm-$SLURM_ARRAY_JOB_ID}" \
  --max-restarts 20 "$@"
