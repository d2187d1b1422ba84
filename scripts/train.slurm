#!/bin/bash
# Usage: sbatch scripts/train.slurm --stages recipes/bimatting --prefix DATA --distill ...
# Submit from the checkout, with its environment active. sbatch's options override those below.
#SBATCH --job-name=mattekd
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=9
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# A port for each job, in case two share a node.
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# Three minutes before the limit, have the ranks save and exit; then queue the job again.
# On pre-emption Slurm sends them SIGTERM, and requeues the job itself.
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1
trap : TERM

srun --kill-on-bad-exit=1 python train_ds.py --resume auto "$@" &
step=$!
# A signal ends `wait` early, while the ranks are still saving.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done

if $out_of_time; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
