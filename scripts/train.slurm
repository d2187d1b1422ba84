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
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1
trap : TERM

# From Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# --gpus-per-task would hide the other ranks' GPUs from NCCL.
[ -z "${SLURM_GPUS_PER_TASK:-}" ] || export SLURM_GPU_BIND=none
srun --kill-on-bad-exit=1 python train_ds.py --resume auto "$@" &
step=$!
# A signal ends `wait` early, while the ranks are still saving.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done

# On pre-emption the ranks get SIGTERM. If they end within the grace time, Slurm counts the job as
# complete, and does not requeue it.
if $out_of_time || scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
