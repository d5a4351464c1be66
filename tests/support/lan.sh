# shellcheck shell=bash
# Hosts for tests written in shell: network namespaces on one switch. Source it before shell.sh, since it
# starts the script again inside namespaces of its own, with which everything that it made or ran ends.
PATH=$PATH:/usr/sbin:/sbin

if [[ -z ${INSIDE_LAN-} ]]; then
    isolate=(unshare --net --mount --pid --fork --kill-child --mount-proc)
    ((EUID == 0)) || isolate+=(--user --map-root-user)
    "${isolate[@]}" ip link add switch type bridge || { echo "skipped: no network namespaces here" && exit 77; }
    INSIDE_LAN=1 exec "${isolate[@]}" bash "$0"
fi
if [[ -d /run/netns ]]; then mount -t tmpfs none /run/netns; else mount -t tmpfs none /run; fi

# make_lan HOSTS: host I gets the address 10.9.0.I+1. What an earlier test made is replaced.
make_lan() {
    local host
    ip -all netns delete
    lan=$BASHPID
    ip link add "switch$lan" up type bridge
    for ((host = 0; host < $1; host++)); do
        ip netns add "host$host"
        ip link add "p$lan.$host" up master "switch$lan" type veth peer name eth0 netns "host$host"
        on_host $host ip address add "10.9.0.$((host + 1))/24" dev eth0
        on_host $host ip link set eth0 up
        on_host $host ip link set lo up
    done
}

on_host() { ip netns exec "host$1" "${@:2}"; }

# limit_host HOST RATE: slows what the host sends.
limit_host() { on_host "$1" tc qdisc add dev eth0 root tbf rate "$2" burst 64kb latency 50ms; }

# cable HOST up|down: the far end of its cable, so that it falls silent and closes nothing.
cable() { ip link set "p$lan.$1" "$2"; }

# start_node HOST NODES COMMAND...: one rank in the background, whose output is added to log.HOST.
start_node() {
    GRADSYNC_SECRET=of-this-test ip netns exec "host$1" \
        gradsync run -n 1 --nodes "$2" --node-rank "$1" --master 10.9.0.1 --no-bind -- "${@:3}" >>"log.$1" 2>&1 &
}
