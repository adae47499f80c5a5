#!/bin/bash
# A monarch-hpc server. Edit it as you like, and submit it as often as you like.
# `monarch` knows a queued job by its --comment. Ranks are dealt to --meshes in order.
#SBATCH --job-name=saved
#SBATCH --comment=monarch:trainers:2
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=00:10:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --output=/srv/lab/home/user1/.monarch/slurm/lab/%j.log
#SBATCH --open-mode=append

export MONARCH_HOME=/srv/lab/home/user1/.monarch
node=(/srv/venv/bin/python -m monarch_hpc.launch --name=saved --meshes=trainers:2 --batch)
# A daemon gets all that the job has on its node, and nothing of another step's.
unset SLURM_{GPUS,TRES,CPUS}_PER_TASK SRUN_CPUS_PER_TASK ${!SLURM_CPU_BIND*} PMI_FD PMIX_RANK
unset SLURM_GPUS SLURM_GPU_BIND SLURM_GPUS_PER_SOCKET SLURM_NTASKS_PER_{GPU,TRES,CORE,SOCKET}

# Only --gpus-per-node gives a step all the job's GPUs. So ask for as many as every node has.
gpus() {
  scontrol --details show job "$1" | awk '
    /TresPerNode=.*gpu/ { inherited = 1 }
    /^ +Nodes=/ { split($0, part, /[=,]gpu[^(,]*:/); if (!nodes++ || part[2] + 0 < least) least = part[2] + 0 }
    END { if (least && !inherited) print "--gpus-per-node=" least }'
}

"${node[@]}" begin --log="$(readlink /proc/$$/fd/1)" || exit
trap : TERM  # Outlive the signal, so that the daemons have time to clean up.
srun --mpi=pmi2 --nodes=$SLURM_JOB_NUM_NODES --ntasks=$SLURM_JOB_NUM_NODES $(gpus $SLURM_JOB_ID) \
    --ntasks-per-node=1 --overlap --whole --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    "${node[@]}" serve &
exec "${node[@]}" script -- /srv/lab/home/user1/.monarch/code/66be03cbc468/work/train.py
