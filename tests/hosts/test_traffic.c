/* What crosses the network, as the hosts' interfaces count it. */
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/types.h"
#include "hosts/sockets.h"
#include "support/hosts.h"

enum { HOST_COUNT = 5, BYTES = 8 << 20 };

static struct hosts *hosts;
static bool skipped;

static uint64_t loopback_bytes(void) {
    FILE *file = fopen("/proc/self/net/dev", "re");
    CHECK(file);
    unsigned long long bytes = 0;
    for (char line[512], *name; fgets(line, sizeof line, file);)
        if ((name = strstr(line, " lo:"))) bytes = strtoull(name + strlen(" lo:"), NULL, 10);
    fclose(file);
    return bytes;
}

static void reduce_once(struct rank *self) {
    static float values[BYTES / sizeof(float)];
    for (size_t i = 0; i < COUNT_OF(values); i++) values[i] = (float)(i % 1000);
    uint64_t before = loopback_bytes();
    CHECK_OK(gsync_allreduce(self->group, values, values, COUNT_OF(values), GSYNC_F32, GSYNC_SUM));
    for (size_t i = 0; i < COUNT_OF(values); i++) CHECK(values[i] == (float)(i % 1000 * self->size));
    CHECK(loopback_bytes() - before < BYTES / 100);
    ((int *)self->shared)[self->rank] = connections_that_received(BYTES / 64);
    meet_outside(self);
}

/* No all-reduce over `used` hosts can send less than 2 (used - 1) buffers in all. Headers add a little. */
static void assert_least_traffic(const int *host_of, int size, int used) {
    uint64_t bytes = 0;
    for (int host = 0; host < used; host++) bytes -= hosts_sent_bytes(hosts, host);
    run_ranks_placed(hosts, host_of, (struct ranks){.size = size}, reduce_once);
    for (int host = 0; host < used; host++) bytes += hosts_sent_bytes(hosts, host);
    uint64_t least = 2 * (used - 1) * (uint64_t)BYTES;
    assert_in_range(bytes, least, least + least / 8);
}

TEST(each_hosts_data_crosses_the_network_once_and_none_crosses_loopback) {
    assert_least_traffic((int[]){0, 0, 0, 0, 1, 1, 1, 1}, 8, 2);
    assert_least_traffic((int[]){0, 1, 0, 0, 0, 0}, 6, 2);
    assert_least_traffic((int[]){1, 0, 1, 2, 0, 1, 1}, 7, 3);
    assert_least_traffic((int[]){0, 1, 2, 3, 0, 1, 2, 3, 0, 1}, 10, 4);
    assert_least_traffic((int[]){4, 3, 2, 1, 0, 4, 4, 2}, 8, 5);
}

static int busy_connections(int ranks_on_each, int connections) {
    return *(int *)run_ranks_on_hosts(hosts, (int[HOST_COUNT]){ranks_on_each, ranks_on_each},
                                      (struct ranks){.config.connections = connections}, reduce_once);
}

TEST(every_connection_to_a_peer_carries_its_share) {
    assert_int_equal(busy_connections(1, 1), 1);
    assert_int_equal(busy_connections(1, 3), 3);
    assert_int_equal(busy_connections(1, 8), 8);
}

static void claim_speed(struct rank *self) {
    struct ethtool_cmd settings = {.cmd = ETHTOOL_SSET};
    struct ifreq request = {.ifr_name = "fast0", .ifr_data = (char *)&settings};
    ethtool_cmd_speed_set(&settings, *(uint32_t *)self->context);
    CHECK(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCETHTOOL, &request) == 0);
}

static int automatic_connections(uint32_t megabits, int ranks_on_each) {
    run_ranks_on_hosts(hosts, (int[HOST_COUNT]){1}, (struct ranks){.no_group = true, .context = &megabits},
                       claim_speed);
    return busy_connections(ranks_on_each, 0);
}

/* A veth always claims 10 Gbit/s, so rank 0's address moves to a tap device, whose speed can be set. */
TEST(connections_follow_the_speed_of_the_interface) {
    assert_int_equal(busy_connections(1, 0), 1);
    if (access("/dev/net/tun", W_OK) != 0) {
        puts("skipped: /dev/net/tun cannot be opened");
        skipped = true;
        skip();
    }
    hosts_shell(hosts, 0,
                "ip tuntap add fast0 mode tap; ip link set fast0 up; ip -4 address flush eth0; ip address "
                "add %s/32 dev fast0;"
                " ip route add %s dev eth0",
                hosts_address(hosts, 0), hosts_address(hosts, 1));
    assert_int_equal(automatic_connections(1000, 1), 1);
    assert_int_equal(automatic_connections(25000, 1), 3);
    assert_int_equal(automatic_connections(40000, 2), 2);
    assert_int_equal(automatic_connections(400000, 1), 8);
    assert_int_equal(automatic_connections((uint32_t)SPEED_UNKNOWN, 1), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_hosts_data_crosses_the_network_once_and_none_crosses_loopback),
        cmocka_unit_test(every_connection_to_a_peer_carries_its_share),
        cmocka_unit_test(connections_follow_the_speed_of_the_interface),
    };
    hosts = hosts_create(HOST_COUNT);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    hosts_destroy(hosts);
    return failures || !skipped ? failures : EXIT_SKIPPED;
}
