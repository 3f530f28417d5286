#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#
#   GRADWATCH_DISCOVERY_DIR=/shared/gradwatch/targets sbatch train.sbatch train.py --epochs 3
#
# The run is named after the job id. Each rank takes port 19400 plus its local rank, or a free one
# where another job on the node was first, and lists itself in the discovery folder.
set -euo pipefail

: "${GRADWATCH_DISCOVERY_DIR:?must be a shared folder that Prometheus reads}"

# Opens the metrics and the live page to the cluster's network. Set GRADWATCH_METRICS_TOKEN to restrict them.
# Where nodes cannot be scraped, set GRADWATCH_PUSHGATEWAY instead of this and the folder.
export GRADWATCH_METRICS_HOST="${GRADWATCH_METRICS_HOST:-0.0.0.0}"

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${nodes%%$'\n'*}:29400" \
    "$@"
