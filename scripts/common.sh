# shellcheck shell=bash
# Sourced by the scripts: getting the Debian packages that they need, and building quietly.

is_installed() {
    dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null | grep -x installed >/dev/null
}

apt_install() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0)
    if ((EUID != 0)); then
        command -v sudo >/dev/null || return 1
        apt=(sudo "${apt[@]}")
    fi
    # One broken source fails the update, yet the others may have all that is needed.
    "${apt[@]}" update || true
    "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# need PACKAGE...: installs those that are missing. Where it cannot, it lists them and carries on, since
# they may have been installed some other way.
need() {
    if ! command -v apt-get >/dev/null; then
        echo "This needs what Debian calls: $*" >&2
        return
    fi
    local package missing=()
    for package; do is_installed "$package" || missing+=("$package"); done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}" >&2
    apt_install "${missing[@]}" >&2 ||
        echo "That failed. If what follows fails too, run as root: apt-get install ${missing[*]}" >&2
}

# What the library and the examples are built from, and the data set.
need_demo_packages() {
    need gcc libc6-dev binutils cmake ninja-build pkg-config libsodium-dev libxxhash-dev libdlpack-dev \
        zlib1g-dev libopenblas-dev dataset-fashion-mnist
}

need_opencl() { need ocl-icd-libopencl1 pocl-opencl-icd; }

need_test_packages() {
    need_demo_packages
    need_opencl
    local packages=(libcmocka-dev g++ clang libclang-rt-dev git jq file dpkg-dev bsdutils iproute2 nftables
        opencl-c-headers libclblast-dev libsimde-dev python3-venv python3-dev
        openmpi-bin libopenmpi-dev mpich libmpich-dev)
    [[ $(uname -m) != x86_64 ]] || packages+=(qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
    # These add system users and services, which is not for a test to do to a workstation.
    [[ -z ${CI-} ]] || packages+=(slurmd slurmctld slurm-client munge)
    need "${packages[@]}"
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
    local output status=0
    output=$("$@" 2>&1) || status=$?
    ((status == 0)) || printf '%s\n' "$output" >&2
    return "$status"
}
