# shellcheck shell=bash
# Two hosts with names, and what the launchers' tests expect of the program.
# shellcheck source=tests/support/lan.sh
source "$SOURCE_DIR/tests/support/lan.sh"
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

SUM=${SUM:-$BUILD_DIR/tests/launchers/sum}
export SURVIVE=$BUILD_DIR/tests/launchers/survive
export GRADSYNC_TIMEOUT_MS=60000
names=$(mktemp)
printf '127.0.0.1 localhost\n10.9.0.1 host0\n10.9.0.2 host1\n' >"$names"
chmod a+r "$names"
mount --bind "$names" /etc/hosts
rm "$names"

# ./remote HOST COMMAND stands for the remote shell that mpirun starts its daemons with.
make_cluster() {
    make_lan 2
    cat >remote <<'END'
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
mkdir -p "$CLUSTER/$host.tmp"
TMPDIR=$CLUSTER/$host.tmp exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
END
    chmod +x remote
    export CLUSTER=$PWD
}

# expect_sums RANKS HOSTS FILE...: each rank printed the right line twice.
expect_sums() {
    local rank line
    for ((rank = 0; rank < $1; rank++)); do
        line="rank $rank of $1 on $2 hosts: $(($1 * ($1 - 1) / 2))"
        [[ $(cat "${@:3}" | grep -cF "$line") == 2 ]] || fail "not twice: $line" "$(tail -n 20 "${@:3}")"
    done
}
