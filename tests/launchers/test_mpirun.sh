#!/usr/bin/env bash
# OPEN_MPIRUN and MPICH_MPIRUN may name other builds than Debian's.
# shellcheck source=tests/launchers/common.sh
source "$SOURCE_DIR/tests/launchers/common.sh"

OPEN_MPIRUN=${OPEN_MPIRUN:-mpirun.openmpi}
MPICH_MPIRUN=${MPICH_MPIRUN:-mpirun.mpich}
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

open_mpirun() {
    expect_status 0 ./remote host0 "timeout 100 $OPEN_MPIRUN --oversubscribe --bind-to none --mca plm_rsh_agent $PWD/remote $*"
}

mpich_mpirun() { expect_status 0 ./remote host0 "timeout 100 $MPICH_MPIRUN -launcher ssh -launcher-exec $PWD/remote $*"; }

# build_with_mpi COMPILER: makes ./sum.
build_with_mpi() {
    need_program "$1"
    "$1" -DWITH_MPI -I"$SOURCE_DIR/include" "$SOURCE_DIR/tests/launchers/sum.c" -o sum \
        -L"$LIBRARY_DIR" -Wl,-rpath,"$LIBRARY_DIR" -lgradsync
}

test_open_mpi_needs_no_address_or_secret() {
    need_program "$OPEN_MPIRUN"
    make_cluster
    open_mpirun -n 3 "$SUM"
    expect_sums 3 1 out
    open_mpirun --host host1:2,host0:1 -n 3 "$SUM"
    expect_sums 3 2 out
}

test_mpich_needs_no_address_or_secret() {
    need_program "$MPICH_MPIRUN"
    make_cluster
    mpich_mpirun -n 3 "$SUM"
    expect_sums 3 1 out
    mpich_mpirun -hosts host1:2,host0:1 -n 3 "$SUM"
    expect_sums 3 2 out
}

test_mpich_is_asked_for_the_size_when_it_gives_only_a_port() {
    need_program "$MPICH_MPIRUN"
    make_cluster
    mpich_mpirun -pmi-port -n 3 "$SUM"
    expect_sums 3 1 out
    mpich_mpirun -pmi-port -hosts host1:2,host0:1 -n 3 "$SUM"
    expect_sums 3 2 out
    mpich_mpirun -pmi-port -n 1 "$SUM"
    expect_sums 1 1 out
}

# Without its own variables, Open MPI's mpirun is a plain PMIx launcher, as PALS and prterun are.
test_a_pmix_launcher_is_asked_for_the_size() {
    need_program "$OPEN_MPIRUN"
    make_cluster
    open_mpirun -n 3 env -u OMPI_COMM_WORLD_SIZE -u OMPI_COMM_WORLD_RANK "$SUM"
    expect_sums 3 1 out
    open_mpirun --host host1,host0 -n 2 env -u OMPI_COMM_WORLD_SIZE -u OMPI_COMM_WORLD_RANK "$SUM"
    expect_sums 2 2 out
}

test_an_outer_launch_of_one_does_not_split_the_ranks_of_mpirun() {
    need_program "$OPEN_MPIRUN" "$MPICH_MPIRUN"
    make_cluster
    RANK=0 WORLD_SIZE=1 open_mpirun -n 2 "$SUM"
    expect_sums 2 1 out
    RANK=0 WORLD_SIZE=1 mpich_mpirun -n 2 "$SUM"
    expect_sums 2 1 out
    RANK=0 WORLD_SIZE=1 mpich_mpirun -pmi-port -hosts host1,host0 -n 2 "$SUM"
    expect_sums 2 2 out
    open_mpirun -n 1 "$MPICH_MPIRUN" -n 2 "$SUM"
    expect_sums 2 1 out

    # Here both sets of variables appear in the same process, so either could be the inner one.
    expect_status 1 on_host 0 "$MPICH_MPIRUN" -genv RANK 0 -genv WORLD_SIZE 1 -n 2 "$SUM"
    expect_text err 'WORLD_SIZE says that this process is alone, but PMI_SIZE=2'
}

test_an_inner_launch_of_one_stays_alone() {
    need_program "$MPICH_MPIRUN"
    make_cluster
    mpich_mpirun -n 2 gradsync run -n 1 -- "$SUM"
    expect_equal "$(grep -c 'rank 0 of 1 on 1 hosts' out)" 4
}

# mpirun has to be told not to end the survivors; MPICH's then tells them with SIGUSR1.
expect_survivors() {
    local rank_variable=$1
    # shellcheck disable=SC2016
    printf '#!/bin/sh\ntrap "" USR1\n[ "$%s" = 0 ] && set die\n%s "$@"\nexit 0\n' "$rank_variable" "$SURVIVE" >rank
    chmod +x rank
    ./remote host0 "timeout 100 ${*:2} -n 3 $PWD/rank" >out 2>err || true
    [[ $(grep -c '2 survivors' out) == 2 ]] || fail "the survivors did not go on" "$(tail -n 20 out err)"
}

test_open_mpi_can_leave_survivors_running() {
    need_program "$OPEN_MPIRUN"
    make_cluster
    expect_survivors OMPI_COMM_WORLD_RANK "$OPEN_MPIRUN" --oversubscribe --enable-recovery
}

test_mpich_can_leave_survivors_running() {
    need_program "$MPICH_MPIRUN"
    make_cluster
    expect_survivors PMI_RANK "$MPICH_MPIRUN" -disable-auto-cleanup
}

test_open_mpi_still_works_for_the_program_itself() {
    build_with_mpi mpicc.openmpi
    make_cluster
    OPEN_MPIRUN=mpirun.openmpi open_mpirun --mca pml ob1 --mca btl self,tcp --host host0,host1 -n 2 "$PWD/sum"
    expect_sums 2 2 out
}

test_open_mpi_can_carry_the_data_of_ranks_that_met_through_it() {
    need_program "$OPEN_MPIRUN"
    make_cluster
    open_mpirun --mca pml ob1 --mca btl self,tcp -x GRADSYNC_TRANSPORT=mpi --host host0,host1 -n 2 "$SUM"
    expect_sums 2 2 out
}

test_mpich_still_works_for_the_program_itself() {
    build_with_mpi mpicc.mpich
    make_cluster
    MPICH_MPIRUN=mpirun.mpich mpich_mpirun -genv UCX_TLS self,tcp -hosts host0,host1 -n 2 "$PWD/sum"
    expect_sums 2 2 out
    MPICH_MPIRUN=mpirun.mpich mpich_mpirun -pmi-port -genv UCX_TLS self,tcp -hosts host0,host1 -n 2 "$PWD/sum"
    expect_sums 2 2 out
    MPICH_MPIRUN=mpirun.mpich mpich_mpirun -pmi-port -genv UCX_TLS self,tcp -hosts host0,host1 -n 2 "$PWD/sum" mpi-first
    expect_sums 2 2 out
}

run_tests
