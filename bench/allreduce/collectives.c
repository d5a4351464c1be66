/* Times float32 collectives, of gradsync or of any MPI; see timing.h. BYTES is the size of the whole
 * buffer. All but reduce-scatter work in place. */
#include <err.h>

#include "library.h"
#include "timing.h"

static void expect(const struct trial *trial, size_t index, float got, int expected) {
    if (got != (float)expected)
        errx(1, "rank %d: element %zu of %zu is %g, not %d", trial->rank, index, trial->count, got, expected);
}

static int sum_of_inputs(const struct trial *trial, size_t index) {
    return trial->world * (trial->world - 1) / 2 + trial->world * input_value(trial, 0, index);
}

static void allreduce(const struct trial *trial) { library_allreduce(trial->values, trial->count); }

static void verify_allreduce(const struct trial *trial) {
    for (size_t i = 0; i < trial->count; i++) expect(trial, i, trial->values[i], sum_of_inputs(trial, i));
}

static void broadcast(const struct trial *trial) { library_broadcast(trial->values, trial->count); }

static void verify_broadcast(const struct trial *trial) {
    for (size_t i = 0; i < trial->count; i++) expect(trial, i, trial->values[i], input_value(trial, 0, i));
}

static void allgather(const struct trial *trial) { library_allgather(trial->values, trial->part_count); }

static void verify_allgather(const struct trial *trial) {
    for (size_t i = 0; i < trial->count; i++)
        expect(trial, i, trial->values[i], input_value(trial, (int)(i / trial->part_count), i));
}

static void reduce_scatter(const struct trial *trial) {
    library_reduce_scatter(trial->values, trial->part, trial->part_count);
}

static void verify_reduce_scatter(const struct trial *trial) {
    size_t first = trial->rank * trial->part_count;
    for (size_t i = 0; i < trial->part_count; i++)
        expect(trial, first + i, trial->part[i], sum_of_inputs(trial, first + i));
}

static void barrier(__attribute__((unused)) const struct trial *trial) { library_barrier(); }

int main(int argc, char **argv) {
    static const struct work WORKS[] = {
        {"allreduce", allreduce, verify_allreduce, .repeats = 1},
        {"broadcast", broadcast, verify_broadcast, .repeats = 1},
        {"allgather", allgather, verify_allgather, .divided = true, .repeats = 1},
        {"reduce-scatter", reduce_scatter, verify_reduce_scatter, .divided = true, .repeats = 1},
        {"barrier", barrier, .repeats = 1},
        {0},
    };
    return time_works(WORKS, argc, argv);
}
