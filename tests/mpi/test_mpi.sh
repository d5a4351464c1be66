#!/usr/bin/env bash
# test_mpi.sh openmpi|mpich MPIRUN
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

MPI=$1 MPIRUN=$2
AWARE=$BUILD_DIR/tests/mpi/mpi_aware_$MPI
UNAWARE=$BUILD_DIR/tests/mpi/mpi_unaware
[[ -x $MPIRUN && -x $AWARE ]] || skip "$MPI and its development files were not installed when CMake ran"
export GRADSYNC_TIMEOUT_MS=60000 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

launch() {
    local options=()
    [[ $MPI != openmpi ]] || options=(--oversubscribe --bind-to none)
    TMPDIR=$PWD timeout 200 "$MPIRUN" "${options[@]}" -n "$@" </dev/null
}

unaware() { GRADSYNC_TRANSPORT=mpi launch 3 "$UNAWARE" "$@"; }
aware() { launch 3 "$AWARE" "$@"; }

test_collectives_and_messages_match_the_reference_in_a_program_without_mpi() {
    expect_status 0 unaware collectives messages
}

test_the_transport_suite_passes_over_mpi() {
    expect_status 0 launch 2 "$BUILD_DIR/tests/transport/test_transport_links" mpi
}

test_mpis_own_network_path_works_and_needs_no_call_after_ours_returns() {
    export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
    export MPIR_CVAR_NOLOCAL=1 UCX_TLS=self,tcp UCX_NET_DEVICES=lo
    expect_status 0 unaware root_stops_calling messages buffers_after_failure leave_mpi_together
}

test_groups_of_the_same_processes_never_mix_and_may_be_left_open() {
    expect_status 0 unaware several_groups group_left_open
}

test_mpi_keeps_no_buffer_of_a_failed_call_and_still_finalizes() {
    export UCX_RCACHE_ENABLE=n # or UCX 1.18 asserts, on finalizing, that no send is left over
    expect_status 0 unaware mismatch buffers_after_failure
}

test_waiting_for_a_late_rank_burns_no_core() { expect_status 0 unaware late_rank; }

test_a_stopped_rank_is_named_and_holds_up_no_exit() {
    local status=0
    unaware stopped_rank >out 2>&1 || status=$?
    ((status != 124)) || fail "mpirun never ended"
    expect_text out 'timed out .* waiting for rank 1 '
}

test_a_program_with_its_own_mpi_makes_groups_from_communicators() {
    expect_status 0 aware init parts_of_the_world bad_communicators beside_own_messages finalize
}

test_a_program_may_call_mpi_meanwhile_and_finalizing_early_is_an_error() {
    expect_status 0 aware init_for_threads at_once_with_own_calls finalize_too_soon
}

test_a_rank_that_never_comes_is_a_timeout() { expect_status 42 aware init absent_rank; }

test_a_missing_or_wrong_library_is_explained() {
    export GRADSYNC_TRANSPORT=mpi
    GRADSYNC_MPI_LIBRARY=/absent/libmpi.so expect_status 1 gradsync run -n 2 -- "$UNAWARE" messages
    expect_text err 'cannot load GRADSYNC_MPI_LIBRARY: /absent/libmpi.so'
    GRADSYNC_MPI_LIBRARY=libm.so.6 expect_status 1 gradsync run -n 2 -- "$UNAWARE" messages
    expect_text err 'lacks MPI_Initialized'
}

test_ranks_that_mpi_did_not_start_are_told_so() {
    GRADSYNC_MPI_LIBRARY=$(ldd "$AWARE" | awk '$1 ~ /^libmpi(ch)?\.so/ { print $3 }')
    export GRADSYNC_MPI_LIBRARY GRADSYNC_TRANSPORT=mpi TMPDIR=$PWD
    expect_status 1 gradsync run -n 2 -- "$UNAWARE" messages
    expect_text err "2 ranks are not the 1 of MPI_COMM_WORLD \((Open MPI|MPICH)"
}

if [[ $MPI == mpich ]]; then
    test_mpichs_binary_interface_is_recognised_under_another_name() {
        export GRADSYNC_MPI_LIBRARY=$BUILD_DIR/tests/mpi/libmpi_renamed.so
        gradsync doctor >report || true
        expect_text report 'MVAPICH Version: 4.0'
        expect_status 0 unaware messages
    }
fi

test_the_library_does_not_link_mpi() {
    readelf --dynamic --dyn-syms --wide "$BUILD_DIR/libgradsync.so" >dynamic
    expect_text dynamic gsync_group_from_mpi
    ! grep -E 'libmpi| MPI_|ompi_' dynamic || fail "it does"
}

run_tests
