#!/usr/bin/env bash
# A real Slurm: a controller, and a slurmd on each of two hosts.
# shellcheck source=tests/launchers/common.sh
source "$SOURCE_DIR/tests/launchers/common.sh"

both_nodes_are_idle() { [[ $(on_host 0 sinfo --noheader --states idle --format %D 2>/dev/null) == 2 ]]; }

start_slurm() {
    need_program slurmctld slurmd srun munged mungekey
    [[ $(awk '{ print $3; exit }' /proc/self/uid_map) != 1 ]] || skip "slurmd needs the real root"
    make_cluster
    export SLURM_CONF=$PWD/slurm.conf
    cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool.%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=host[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
END
    echo CgroupPlugin=cgroup/v1 >cgroup.conf # the one that asks nothing of the machine while it is not used
    mkdir state spool.host0 spool.host1
    mungekey --keyfile munge.key
    munged --foreground --force --socket "$PWD/munge.socket" --key-file "$PWD/munge.key" \
        --pid-file "$PWD/munge.pid" --seed-file "$PWD/munge.seed" 2>munge.log &
    eventually test -S munge.socket
    ./remote host0 exec slurmctld -D 2>slurmctld.log &
    eventually grep -qs 'Running as primary' slurmctld.log
    ./remote host0 exec slurmd -D 2>slurmd0.log &
    ./remote host1 exec slurmd -D 2>slurmd1.log &
    eventually both_nodes_are_idle
    disown -a # they end with this script's namespaces
}

srun_two() { on_host 0 timeout 100 srun --nodes 2 "$@"; }

test_plain_srun_needs_only_a_secret() {
    start_slurm
    expect_status 0 on_host 0 srun --nodes 1 --ntasks 3 "$SUM"
    expect_sums 3 1 out

    expect_status 1 srun_two --ntasks 2 "$SUM"
    expect_text err 'set GRADSYNC_SECRET'

    # Two jobs at once, on the same nodes and with the same secret.
    (umask 077 && echo 'of this test' >secret)
    export GRADSYNC_SECRET_FILE=$PWD/secret
    srun_two --ntasks 2 "$SUM" >other 2>&1 &
    expect_status 0 srun_two --ntasks 3 --distribution cyclic "$SUM"
    wait $!
    expect_sums 3 2 out
    expect_sums 2 2 other

    RANK=0 WORLD_SIZE=1 expect_status 1 srun_two --ntasks 2 "$SUM"
    expect_text err 'WORLD_SIZE says that this process is alone, but SLURM_STEP_NUM_TASKS=2'
    expect_status 0 srun_two --ntasks 2 gradsync run -n 1 -- "$SUM"
    expect_equal "$(grep -c 'rank 0 of 1 on 1 hosts' out)" 4

    # shellcheck disable=SC2016
    srun_two --ntasks 4 sh -c '[ "$SLURM_PROCID" = 0 ] && exec "$0" die; exec "$0"' "$SURVIVE" >out 2>err || true
    expect_equal "$(grep -c '3 survivors' out)" 3
}

run_tests
