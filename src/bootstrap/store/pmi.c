/* A store on the name service of MPICH's mpirun. The protocol is PMI-1: lines of "key=value" words over the
 * descriptor PMI_FD, or with `mpirun -pmi-port` over a connection to PMI_PORT. The program's own MPI may use
 * PMI before or after us. */
#include <limits.h>
#include <pthread.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/types.h"
#include "bootstrap/store/store.h"
#include "net/stream.h"
#include "os/fd.h"

/* A published value must be short text, so ours goes in pieces of hex digits, each marked MORE or LAST. */
enum { PIECE_BYTES = 96, LINE_MAX_BYTES = 1024, MORE = 'm', LAST = 'l' };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    int fd;
    pid_t process; /* 0 until it is used */
    ino_t socket;
    int dialed;   /* our own connection to PMI_PORT, or -1 */
    int64_t size; /* what PMI_PORT answered, or 0 */
} pmi = {.dialed = -1};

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

static void use_descriptor(int fd) {
    pmi.fd = fd;
    pmi.process = getpid();
    pmi.socket = socket_behind(fd);
}

static gsync_status resolve_port(struct address_list *found, struct deadline *deadline) {
    char host[SETTING_TEXT_MAX];
    TRY(environment_text("PMI_PORT", host));
    char *colon = strrchr(host, ':');
    long port = colon ? strtol(colon + 1, NULL, 10) : 0;
    if (port < 1 || port > UINT16_MAX) return FAIL(GSYNC_ERR_ARGUMENT, "expected HOST:PORT");
    *colon = '\0';
    struct resolver resolver = {0};
    gsync_status status = resolver_try(&resolver, host, (int)port, found);
    while (status == GSYNC_ERR_PEER && resolver.query &&
           (status = deadline_poll(deadline, NULL, 0, 0)) == GSYNC_OK)
        status = resolver_try(&resolver, host, (int)port, found);
    resolver_close(&resolver);
    return status;
}

/* The launcher keeps one connection for each rank, the one that greeted it last. If the program's MPI has
 * made one, a second of ours would receive the replies to MPI's barriers, so we share MPI's as we share
 * PMI_FD. Returns that connection, or -1. */
static int connection_of_mpi(const struct address_list *launcher) {
    enum { SEARCHED_DESCRIPTORS = 4096 };
    for (int fd = 0; fd < SEARCHED_DESCRIPTORS; fd++) {
        if (fd == pmi.dialed || !socket_behind(fd)) continue;
        struct address peer = socket_peer(fd);
        for (int i = 0; i < launcher->count; i++)
            if (peer.port == launcher->at[i].port && address_same_ip(&peer, &launcher->at[i])) return fd;
    }
    return -1;
}

/* The launcher answers a greeting with an acknowledgement, and lines that set size, rank and debug. */
static gsync_status greet(struct deadline *deadline) {
    enum { REPLY_LINES = 4 };
    static const char SIZE[] = "cmd=set size=";
    int64_t id = 0;
    TRY(environment_integer("PMI_ID", 0, INT_MAX, &id));
    char line[LINE_MAX_BYTES];
    snprintf(line, sizeof line, "cmd=initack pmiid=%d\n", (int)id);
    TRY(stream_write(pmi.fd, line, strlen(line), deadline));
    for (int i = 0; i < REPLY_LINES; i++) {
        TRY(read_line(line, deadline));
        if (strncmp(line, "cmd=", strlen("cmd=")) != 0)
            return FAIL(GSYNC_ERR_CORRUPT, "it does not speak PMI");
        if (strncmp(line, SIZE, strlen(SIZE)) == 0) pmi.size = strtol(line + strlen(SIZE), NULL, 10);
    }
    return GSYNC_OK;
}

static gsync_status dial(const struct address *address, struct deadline *deadline) {
    pmi.dialed = socket_connect(address);
    if (pmi.dialed < 0) return FAIL_ERRNO("cannot connect");
    use_descriptor(pmi.dialed);
    gsync_status status = greet(deadline);
    if (status != GSYNC_OK) fd_close(&pmi.dialed);
    return status;
}

static gsync_status find_connection(struct deadline *deadline) {
    struct address_list launcher;
    TRY(resolve_port(&launcher, deadline));
    if (pmi.process != getpid()) pmi.dialed = -1; /* a forked child has closed it */
    int fd = connection_of_mpi(&launcher);
    if (fd < 0) fd = pmi.dialed;
    if (fd < 0) return dial(&launcher.at[0], deadline);
    use_descriptor(fd);
    return pmi.size ? GSYNC_OK : greet(deadline);
}

static gsync_status connect_to_port(struct deadline *deadline) {
    pthread_mutex_lock(&lock);
    gsync_status status = find_connection(deadline);
    pthread_mutex_unlock(&lock);
    return status == GSYNC_OK
               ? status
               : FAIL(status, "the launcher at PMI_PORT cannot be asked: %s", gsync_last_error());
}

static int64_t known_size(void) {
    pthread_mutex_lock(&lock);
    int64_t size = pmi.size;
    pthread_mutex_unlock(&lock);
    return size;
}

gsync_status pmi_ask_size(struct launch_size *size) {
    int64_t timeout_ms;
    TRY(setting_number(SETTING_TIMEOUT_MS, &timeout_ms));
    struct deadline deadline = deadline_in(timeout_ms * NS_PER_MS);
    if (!known_size()) TRY(connect_to_port(&deadline));
    size->all = known_size();
    return GSYNC_OK;
}

gsync_status store_open_pmi(struct store *store) {
    store->keys = (gsync_store){sizeof store->keys, store, publish, look_up};
    store->name = "mpirun's name service";
    int64_t fd = -1;
    TRY(environment_integer("PMI_FD", 0, INT_MAX, &fd));
    if (!socket_behind((int)fd)) {
        if (getenv("PMI_PORT")) return connect_to_port(store->deadline);
        return FAIL(
            GSYNC_ERR_UNSUPPORTED,
            "mpirun's descriptor PMI_FD has been closed: set MASTER_ADDR, MASTER_PORT and GRADSYNC_SECRET");
    }
    pthread_mutex_lock(&lock);
    use_descriptor((int)fd);
    pthread_mutex_unlock(&lock);
    return GSYNC_OK;
}
