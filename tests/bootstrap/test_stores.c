/* The rendezvous through a program's own store, and through a file. */
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>

#include "support/sockets.h"

enum { KEYS_MAX = 16 };

struct table {
    pthread_mutex_t lock;
    int count;
    struct {
        char key[64], value[2048];
        size_t bytes;
    } rows[KEYS_MAX];
};

static int find_row(const struct table *table, const char *key) {
    int row = 0;
    while (row < table->count && strcmp(table->rows[row].key, key) != 0) row++;
    return row;
}

static gsync_status set_row(void *context, const char *key, const void *value, size_t bytes) {
    struct table *table = context;
    pthread_mutex_lock(&table->lock);
    int row = find_row(table, key);
    CHECK(row == table->count && row < KEYS_MAX && bytes <= sizeof table->rows->value); /* set only once */
    snprintf(table->rows[row].key, sizeof table->rows->key, "%s", key);
    memcpy(table->rows[row].value, value, bytes);
    table->rows[table->count++].bytes = bytes;
    pthread_mutex_unlock(&table->lock);
    return GSYNC_OK;
}

static gsync_status get_row(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    struct table *table = context;
    pthread_mutex_lock(&table->lock);
    int row = find_row(table, key);
    *bytes = row < table->count ? table->rows[row].bytes : 0;
    if (*bytes) memcpy(value, table->rows[row].value, *bytes < capacity ? *bytes : capacity);
    pthread_mutex_unlock(&table->lock);
    return GSYNC_OK;
}

static gsync_group_config unaddressed(const struct rank *self) {
    gsync_group_config config = self->config;
    config.master_addr = NULL;
    config.master_port = 0;
    return config;
}

static void rendezvous_through_table(struct rank *self) {
    gsync_group_config config = unaddressed(self);
    config.store = &(gsync_store){sizeof(gsync_store), self->context, set_row, get_row};
    for (int i = 0; i < 5; i++) sum_ranks(&config);
}

TEST(a_store_serves_several_groups_with_no_address_or_secret) {
    static struct table table = {.lock = PTHREAD_MUTEX_INITIALIZER};
    run_ungrouped((struct ranks){.size = 4, .threads = true, .context = &table}, rendezvous_through_table);
}

static gsync_status fail_to_get(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    (void)key, (void)value, (void)capacity;
    *bytes = 3;
    return context ? GSYNC_OK : GSYNC_ERR_SYSTEM;
}

static void use_bad_stores(struct rank *self) {
    gsync_store store = {sizeof store, NULL, set_row, NULL};
    self->config.store = &store;
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_ARGUMENT, "needs both set and get");
    store.get = fail_to_get;
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_SYSTEM, "config.store could not get");
    store.context = &store;
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_CORRUPT, "is damaged");
}

TEST(a_store_that_fails_is_reported) { run_ungrouped((struct ranks){.size = 2}, use_bad_stores); }

struct store_path {
    char folder[32], file[48];
};

static struct store_path make_path(void) {
    struct store_path path = {"/tmp/gradsync-XXXXXX", ""};
    assert_non_null(mkdtemp(path.folder));
    snprintf(path.file, sizeof path.file, "%s/meet", path.folder);
    return path;
}

static void rendezvous_through_file(struct rank *self) {
    gsync_group_config config = unaddressed(self);
    setenv("GRADSYNC_STORE_FILE", self->context, 1);
    if (self->rank == 0) clock_sleep(50 * NS_PER_MS);
    for (int i = 0; i < 3; i++) sum_ranks(&config);
}

static bool crash_once_published(void *path) {
    struct stat file;
    if (stat(path, &file) != 0) return false;
    CHECK((file.st_mode & 0777) == 0600);
    _exit(0);
}

static void leave_stale_file(struct rank *self) {
    self->config.store_file = self->context;
    gsync_set_interrupt_check(crash_once_published, self->context);
    if (self->rank == 0) CHECK_OK(gsync_group_create(&self->config, &self->group));
}

TEST(a_file_is_private_outlasts_a_crash_and_is_removed) {
    struct store_path path = make_path();
    run_ungrouped((struct ranks){.size = 2, .context = path.file}, leave_stale_file);
    assert_int_equal(access(path.file, F_OK), 0);
    run_ungrouped((struct ranks){.size = 3, .context = path.file}, rendezvous_through_file);
    assert_int_equal(rmdir(path.folder), 0);
}

static void refuse_file(struct rank *self) {
    self->config.store_file = self->context;
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_ARGUMENT, "holds something else");
    self->config.store_file = "/nonexistent/meet";
    if (self->rank == 0) CHECK_NO_GROUP(&self->config, GSYNC_ERR_SYSTEM, "cannot create /nonexistent/meet");
}

TEST(a_file_of_the_users_is_never_replaced) {
    struct store_path path = make_path();
    int fd = open(path.file, O_RDWR | O_CREAT, 0600);
    assert_int_equal(write(fd, "notes", 5), 5);
    run_ungrouped((struct ranks){.size = 2, .context = path.file}, refuse_file);
    struct stat file;
    assert_true(stat(path.file, &file) == 0 && file.st_size == 5);
    close(fd), unlink(path.file), rmdir(path.folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_store_serves_several_groups_with_no_address_or_secret),
        cmocka_unit_test(a_store_that_fails_is_reported),
        cmocka_unit_test(a_file_is_private_outlasts_a_crash_and_is_removed),
        cmocka_unit_test(a_file_of_the_users_is_never_replaced),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
