#!/bin/bash
# A throw-away Slurm cluster with pretend GPUs. It needs root.
#
#   slurm-cluster.sh up DIR [accounting]     start it; `accounting` adds slurmdbd and MariaDB, for sacct
#   slurm-cluster.sh start DIR DAEMON [-c]   start slurmctld, n1, n2 or n3 again; -c makes slurmctld forget all jobs
#   slurm-cluster.sh down DIR
#
# Its files are in DIR, and its daemons in a network namespace that has only loopback. DIR/bin has Slurm's commands,
# wrapped so that they reach this cluster and no other; they note each call in DIR/log/calls.
set -eu
dir=$2
export SLURM_CONF=$dir/slurm.conf PATH=$PATH:/usr/sbin

inside() { nsenter --net --target "$(cat "$dir/run/namespace.pid")" "$@"; }

retry() {
    for _ in $(seq 1200); do
        "$@" && return
        sleep 0.1
    done
    echo "Gave up waiting for: $*" >&2
    return 1
}

make_namespace() {
    # Slurm's address look-ups fail if 127.0.0.1 is the only address.
    unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo $$ >"$0" && exec sleep infinity' \
        "$dir/run/namespace.pid" >/dev/null 2>&1 &
    retry test -s "$dir/run/namespace.pid"
}

wrap_commands() {
    install -m 666 /dev/null "$dir/log/calls"
    for name in sacct sbatch scancel scontrol sinfo squeue srun; do
        cat >"$dir/bin/$name" <<END
#!/bin/sh
export SLURM_CONF=$SLURM_CONF
[ "\$(readlink /proc/self/ns/net)" = "$(inside readlink /proc/self/ns/net)" ] && exec $(command -v $name) "\$@"
echo $name "\$1" >>$dir/log/calls
exec nsenter --net --target $(cat "$dir/run/namespace.pid") $(command -v $name) "\$@"
END
        chmod 755 "$dir/bin/$name"
    done
}

configure() {
    # Slurm names a GPU to a job only if its file is a character device.
    for gpu in n1-gpu0 n1-gpu1 n2-gpu0 n2-gpu1 n3-gpu0; do ln -s /dev/null "$dir/dev/$gpu"; done
    cat >"$dir/gres.conf" <<END
NodeName=n1 Name=gpu Type=a30 File=$dir/dev/n1-gpu[0-1]
NodeName=n2 Name=gpu Type=a30 File=$dir/dev/n2-gpu[0-1]
NodeName=n3 Name=gpu Type=a100 File=$dir/dev/n3-gpu0
NodeName=n[1-2] Name=shard Count=48
END
    cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its old credential to expire, which takes two minutes by default.
AuthInfo=socket=$dir/run/munge.sock,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/run/slurmctld.pid
SlurmdPidFile=$dir/run/%n.pid
SlurmctldLogFile=$dir/log/slurmctld.log
SlurmdLogFile=$dir/log/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
GresTypes=gpu,shard
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
NodeName=DEFAULT CPUs=16 RealMemory=64000
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16821 Gres=gpu:a30:2,shard:48 Features=ib
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16822 Gres=gpu:a30:2,shard:48 Features=ib
NodeName=n3 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16823 Gres=gpu:a100:1 Features=a100_80gb
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=60 MaxTime=2-0 Default=YES
PartitionName=high Nodes=ALL PriorityTier=10 PreemptMode=OFF
END
}

start_munge() {
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
    munged --socket="$dir/run/munge.sock" --key-file="$dir/munge.key" --pid-file="$dir/run/munged.pid" \
        --log-file="$dir/log/munged.log" --seed-file="$dir/run/munged.seed"
}

start_accounting() {
    local database=(--no-defaults --datadir="$dir/database" --user=root)
    inside mariadb-install-db "${database[@]}" --skip-test-db >"$dir/log/mariadb.log" 2>&1
    inside mariadbd "${database[@]}" --socket="$dir/run/mariadb.sock" --pid-file="$dir/run/mariadb.pid" \
        --bind-address=127.0.0.1 --skip-grant-tables --innodb-flush-log-at-trx-commit=0 >>"$dir/log/mariadb.log" 2>&1 &
    retry test -S "$dir/run/mariadb.sock"
    install -m 600 /dev/stdin "$dir/slurmdbd.conf" <<END
AuthInfo=socket=$dir/run/munge.sock
DbdHost=localhost
SlurmUser=root
PidFile=$dir/run/slurmdbd.pid
LogFile=$dir/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END
    cat >>"$SLURM_CONF" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass=$dir/run/munge.sock
END
    inside slurmdbd
    retry inside sacctmgr --immediate add cluster test >/dev/null 2>&1
}

start() {
    if [ "$1" = slurmctld ]; then inside "$@"; else inside slurmd -N "$1"; fi
}

all_idle() { [ "$(inside sinfo --noheader --partition=low --states=idle --format=%D/%t)" = 3/idle ]; }

# Jobs outlive their slurmd, but none can leave the namespace.
all_killed() {
    local namespace found=0
    namespace=$(inside readlink /proc/self/ns/net)
    for pid in $(find /proc/[0-9]*/ns/net -lname "${namespace//[][]/?}" 2>/dev/null | cut -d/ -f3); do
        [ "$pid" = "$(cat "$dir/run/namespace.pid")" ] || { kill -KILL "$pid" 2>/dev/null && found=1; }
    done
    return $found
}

case $1 in
up)
    mkdir -p "$dir"/{bin,dev,log,run,state,spool/n{1,2,3}}
    chmod 755 "$dir" "$dir/run"
    make_namespace
    wrap_commands
    configure
    start_munge
    [ "${3:-}" != accounting ] || start_accounting
    for daemon in slurmctld n1 n2 n3; do start $daemon; done
    retry all_idle
    ;;
start) start "${@:3}" ;;
down)
    # If the namespace's keeper is gone, its process id may by now be anyone's.
    grep --quiet --null-data --line-regexp --fixed-strings "SLURM_CONF=$SLURM_CONF" "/proc/$(cat "$dir/run/namespace.pid")/environ"
    [ "$(inside readlink /proc/self/ns/net)" != "$(readlink /proc/self/ns/net)" ]
    retry all_killed
    kill "$(cat "$dir/run/munged.pid")" "$(cat "$dir/run/namespace.pid")"
    ;;
*) exit 2 ;;
esac
