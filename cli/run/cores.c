#include "run/cores.h"

#include <stdio.h>
#include <stdlib.h>

struct core {
    int number;
    long package, physical;
};

static long topology(int core, const char *file) {
    char path[128], line[32] = "";
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/%s", core, file);
    FILE *stream = fopen(path, "re");
    if (!stream) return 0;
    long first = fgets(line, sizeof line, stream) ? strtol(line, NULL, 10) : 0;
    fclose(stream);
    return first;
}

/* Linux often numbers the two threads of a physical core far apart. In numeric order, two ranks would each
 * get one thread of every core. */
static int by_place(const void *left, const void *right) {
    const struct core *a = left, *b = right;
    if (a->package != b->package) return a->package < b->package ? -1 : 1;
    if (a->physical != b->physical) return a->physical < b->physical ? -1 : 1;
    return a->number - b->number;
}

bool cores_divide(int ranks, cpu_set_t *shares) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < ranks) return false;

    struct core cores[CPU_SETSIZE];
    int count = 0;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed))
            cores[count++] = (struct core){core, topology(core, "physical_package_id"),
                                           topology(core, "thread_siblings_list")};
    qsort(cores, count, sizeof *cores, by_place);

    for (int rank = 0; rank < ranks; rank++) {
        CPU_ZERO(&shares[rank]);
        for (int i = 0; i < count / ranks; i++)
            CPU_SET(cores[rank * count / ranks + i].number, &shares[rank]);
    }
    return true;
}
