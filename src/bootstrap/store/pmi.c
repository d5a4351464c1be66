/* A store on the name service of MPICH's mpirun. The protocol is PMI-1: lines of "key=value" words over the
 * descriptor PMI_FD. The program's own MPI may use that descriptor before or after us. */
#include <limits.h>
#include <pthread.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/types.h"
#include "bootstrap/store/store.h"
#include "net/stream.h"

/* A published value must be short text, so ours goes in pieces of hex digits, each marked MORE or LAST. */
enum { PIECE_BYTES = 96, LINE_MAX_BYTES = 1024, MORE = 'm', LAST = 'l' };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    int fd;
    pid_t process; /* 0 until it is used */
    ino_t socket;
} pmi;

static gsync_status read_line(char line[LINE_MAX_BYTES], struct deadline *deadline) {
    for (size_t length = 0; length < LINE_MAX_BYTES; length++) {
        TRY(stream_read(pmi.fd, &line[length], 1, deadline));
        if (line[length] != '\n') continue;
        line[length] = '\0';
        return GSYNC_OK;
    }
    return FAIL(GSYNC_ERR_CORRUPT, "an answer is too long");
}

/* Sends the request in `line`, and overwrites it with the reply. */
static gsync_status exchange_line(char line[LINE_MAX_BYTES], struct deadline *deadline) {
    pthread_mutex_lock(&lock);
    gsync_status status = stream_write(pmi.fd, line, strlen(line), deadline);
    if (status == GSYNC_OK) status = read_line(line, deadline);
    pthread_mutex_unlock(&lock);
    return status;
}

/* The first piece is published last, so that whoever finds it finds all. */
static gsync_status publish(void *context, const char *key, const void *value, size_t bytes) {
    const struct store *store = context;
    size_t pieces = divide_up(bytes, PIECE_BYTES);
    for (size_t piece = pieces; piece-- > 0;) {
        char line[LINE_MAX_BYTES], hex[2 * PIECE_BYTES + 1];
        size_t offset = piece * PIECE_BYTES;
        sodium_bin2hex(hex, sizeof hex, (const uint8_t *)value + offset,
                       min_size(PIECE_BYTES, bytes - offset));
        snprintf(line, sizeof line, "cmd=publish_name service=%s/%zu port=%c%s\n", key, piece,
                 piece + 1 < pieces ? MORE : LAST, hex);
        TRY(exchange_line(line, store->deadline));
        if (!strstr(line, "rc=0")) return FAIL(GSYNC_ERR_SYSTEM, "it answered \"%s\"", line);
    }
    return GSYNC_OK;
}

static gsync_status look_up(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    const struct store *store = context;
    *bytes = 0;
    for (size_t piece = 0; *bytes < capacity; piece++) {
        char line[LINE_MAX_BYTES];
        snprintf(line, sizeof line, "cmd=lookup_name service=%s/%zu\n", key, piece);
        TRY(exchange_line(line, store->deadline));
        const char *text = strstr(line, " port="), *end;
        if (!text || !text[strlen(" port=")]) break;
        text += strlen(" port=");
        size_t length = 0;
        sodium_hex2bin((uint8_t *)value + *bytes, capacity - *bytes, text + 1, strlen(text + 1), NULL,
                       &length, &end);
        *bytes += length;
        if (*text != MORE || length == 0) break;
    }
    return GSYNC_OK;
}

static ino_t socket_behind(int fd) {
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

/* If a rank has used PMI and exits without finalizing, mpirun takes it for crashed and kills the others. We
 * finalize only at exit, because that closes the descriptor, which a later MPI_Init would need. After
 * MPI_Finalize it is closed already. */
__attribute__((destructor)) static void finalize_at_exit(void) {
    if (pmi.process != getpid() || socket_behind(pmi.fd) != pmi.socket) return;
    char line[LINE_MAX_BYTES] = "cmd=finalize\n";
    struct deadline deadline = deadline_in(NS_PER_S);
    gsync_set_interrupt_check(NULL, NULL); /* the program that set the check has ended */
    exchange_line(line, &deadline);
}

gsync_status store_open_pmi(struct store *store) {
    store->keys = (gsync_store){sizeof store->keys, store, publish, look_up};
    store->name = "mpirun's name service";
    int64_t fd = -1;
    TRY(environment_integer("PMI_FD", 0, INT_MAX, &fd));
    ino_t socket = socket_behind((int)fd);
    if (!socket)
        return FAIL(
            GSYNC_ERR_UNSUPPORTED,
            "mpirun's descriptor PMI_FD has been closed: set MASTER_ADDR, MASTER_PORT and GRADSYNC_SECRET");
    pthread_mutex_lock(&lock);
    pmi.fd = (int)fd;
    pmi.process = getpid();
    pmi.socket = socket;
    pthread_mutex_unlock(&lock);
    return GSYNC_OK;
}
