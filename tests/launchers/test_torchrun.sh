#!/usr/bin/env bash
# torchrun comes from the environment that python/env makes, unless TORCHRUN names another.
# shellcheck source=tests/launchers/common.sh
source "$SOURCE_DIR/tests/launchers/common.sh"

TORCHRUN=${TORCHRUN:-${GRADSYNC_VENV:-$SOURCE_DIR/build/python/venv}/bin/torchrun}

test_one_host_needs_nothing() {
    need_program "$TORCHRUN"
    make_cluster
    expect_status 0 ./remote host0 "$TORCHRUN --standalone --nproc-per-node 3 --no-python $SUM"
    expect_sums 3 1 out
}

test_its_store_hands_out_the_address_and_a_secret() {
    need_program "$TORCHRUN"
    make_cluster
    local options="--nnodes 2 --master-addr host0 --master-port 29500 --no-python"
    ./remote host1 "$TORCHRUN $options --node-rank 1 --nproc-per-node 1 $SUM" >second 2>&1 &
    expect_status 0 ./remote host0 "$TORCHRUN $options --node-rank 0 --nproc-per-node 2 $SUM"
    wait $!
    expect_sums 3 2 out second
}

run_tests
