/* Across hosts, devices follow the group's two-level sum tree, even if the ranks of a host are not
 * consecutive. */
#include "exchange/fixture.h"
#include "support/hosts.h"

enum { COUNT = 3001 };

static void sync_each_way(struct rank *self) {
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    for (gsync_strategy strategy = 0; strategy <= GSYNC_STRATEGY_REDUCE_SCATTER; strategy++) {
        gsync_reducer *reducer;
        gsync_reducer_config config = {sizeof config, strategy, .exchange = node.exchange};
        float *values = random_elements(self->rank, GSYNC_F32, COUNT, false);
        gsync_memory memory = upload(node.devices[0], values, COUNT * sizeof *values);
        CHECK_OK(gsync_reducer_create(self->group, &config, COUNT, &reducer));
        CHECK_OK(gsync_reducer_sync_devices(reducer, &memory, COUNT, GSYNC_F32));
        CHECK_OK(gsync_allreduce(self->group, values, values, COUNT, GSYNC_F32, GSYNC_AVG));
        CHECK(holds(node.devices[0], NULL, memory, values, COUNT * sizeof *values));
        gsync_reducer_destroy(reducer);
        gsync_device_free(node.devices[0], memory.handle);
        free(values);
    }
    close_node(&node);
}

TEST(every_strategy_gives_the_bits_of_the_hosts_all_reduce) {
    struct hosts *hosts = hosts_create(3);
    run_ranks_placed(hosts, (int[]){0, 1, 0, 2, 1, 0}, (struct ranks){.size = 6}, sync_each_way);
    hosts_destroy(hosts);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_strategy_gives_the_bits_of_the_hosts_all_reduce)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
