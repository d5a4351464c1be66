#!/usr/bin/env bash
# gradsync devices, and the two examples that use devices.
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

export POCL_DEVICES="pthread pthread" POCL_CACHE_DIR=$BUILD_DIR/pocl

need_opencl() {
    gradsync devices >listed
    grep -q '^opencl:0' listed || skip "there is no OpenCL device"
}

test_json_has_the_kernels_figure_for_the_host() {
    need_program python3
    expect_status 0 gradsync devices --json
    python3 -c '
import json, os
devices = json.load(open("out"))
assert all(d["name"] and d["memory_total"] > 0 for d in devices)
assert devices[-1]["backend"] == "host"
assert devices[-1]["memory_total"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")'
}

test_without_drivers_it_says_what_it_found() {
    mkdir none
    OCL_ICD_VENDORS=$PWD/none CUDA_VISIBLE_DEVICES=-1 expect_status 0 gradsync devices
    expect_text out '^host:0 '
    expect_text out '^cuda: cannot '
    expect_text out '^opencl: .*(no driver|cannot load)'
    CUDA_VISIBLE_DEVICES=-1 expect_status 1 "$BUILD_DIR/examples/softmax/softmax" --devices cuda
    expect_text err 'there is no cuda device: cannot '
}

test_an_unknown_option_is_refused() { expect_status 2 gradsync devices --jsno; }

test_without_a_compiler_the_host_says_so_and_leaves_nothing() {
    mkdir scratch
    TMPDIR=$PWD/scratch CC=no-such-compiler expect_status 1 "$BUILD_DIR/examples/multi_gpu/multi_gpu" host 10
    expect_text err 'no-such-compiler'
    TMPDIR=$PWD/scratch expect_status 0 "$BUILD_DIR/examples/multi_gpu/multi_gpu" host 10
    expect_equal "$(ls -A scratch)" ""
}

test_one_process_for_each_device_reaches_the_mean() {
    need_opencl
    expect_status 0 gradsync run -n 3 -- "$BUILD_DIR/examples/multi_gpu/multi_gpu" opencl 10000
    expect_text out '3 rank\(s\) reached 2\.00; .* own path'
}

test_softmax_reaches_82_percent_on_every_opencl_device() {
    need_opencl
    [[ -d ${FASHION_MNIST_DIR:-/usr/share/datasets/fashion-mnist} ]] || skip "Fashion-MNIST is not installed"
    expect_status 0 "$BUILD_DIR/examples/softmax/softmax" --devices opencl --epochs 2
    expect_equal "$(grep -Ec '^opencl:[0-9]+ +[0-9.]+% +[0-9.]+ s +[0-9.]+ MiB' out)" "$(grep -c '^opencl:[0-9]' listed)"
    tail -n 1 out >last
    expect_text last '^accuracy=0\.8[2-9][0-9]* weights=[0-9a-f]+ sent_bytes=0 seconds='
}

run_tests
