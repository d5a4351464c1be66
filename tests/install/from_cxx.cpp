// examples/minimal as C++, with a config, to show that the header serves that language too.
#include <cstdio>
#include <gradsync.h>

int main() {
    auto config = GSYNC_INIT(gsync_group_config);
    config.timeout_ms = 60000;
    gsync_group *group = nullptr;
    if (gsync_group_create(&config, &group) != GSYNC_OK) return 1;
    double values[] = {static_cast<double>(gsync_rank(group)), 1};
    gsync_status status = gsync_allreduce(group, values, values, 2, GSYNC_F64, GSYNC_AVG);
    std::printf("rank %d holds %g and %g\n", gsync_rank(group), values[0], values[1]);
    gsync_group_destroy(group);
    return status != GSYNC_OK;
}
