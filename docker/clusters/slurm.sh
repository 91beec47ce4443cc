#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=64G
#SBATCH --time=00:10:00

# usage: sbatch slurm.sh IMAGE.sif
# One task on each node, which starts a rank for each of that node's GPUs.
set -euo pipefail

image=${1:?usage: sbatch slurm.sh IMAGE.sif}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000)) # jobs may share a node
# Apptainer mounts the home folder, whose Python packages would otherwise hide the image's.
export PYTHONNOUSERSITE=1

# Some releases of srun don't inherit --cpus-per-task. SLURM_NODEID has its value only on each node.
# shellcheck disable=SC2016
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 \
    bash -c 'exec "$@" --node-rank="$SLURM_NODEID"' bash \
    apptainer run --nv "$image" \
    python /opt/spawnsafe/multinode.py --nodes="$SLURM_JOB_NUM_NODES" --endpoint="${nodes[0]}:$port"
