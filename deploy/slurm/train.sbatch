#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#
#   GRADWATCH_DISCOVERY_DIR=/shared/gradwatch/targets sbatch train.sbatch train.py --epochs 3
#
# The one task on each node is torchrun, so its CPUs are shared by eight ranks and their loaders: fit the number
# to your nodes. --mem=0 asks for all of a node's memory.
#
# The run is named after the job id. Each rank takes port 19400 plus its local rank, or a free one
# where another job on the node was first, and lists itself in the discovery folder.
set -euo pipefail

: "${GRADWATCH_DISCOVERY_DIR:?must be a shared folder that Prometheus reads}"

# Opens the metrics and the live page to the cluster's network. Set GRADWATCH_METRICS_TOKEN to restrict them.
# Where nodes cannot be scraped, set GRADWATCH_PUSHGATEWAY instead of this and the folder.
export GRADWATCH_METRICS_HOST="${GRADWATCH_METRICS_HOST:-0.0.0.0}"

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# In some releases of Slurm, srun does not inherit --cpus-per-task.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${nodes%%$'\n'*}:29400" \
    "$@"
