/* What comes over the connections of the bootstrap layer. */
#include <unistd.h>

#include "base/types.h"
#include "fuzz.h"
#include "membership/state.h"

enum { MEMBERS = 4, GROUP = 0 };

static bool admit(void *context, const struct connect_request *intent) {
    return (void)context, (void)intent, true;
}

/* Nobody gets in without the key, however the bytes are cut. */
void fuzz_handshake(struct input input) {
    struct job_key pass = {0, {7}};
    struct handshake handshake;
    int ends[2];
    uint8_t choice = take_byte(&input), piece[128];
    open_pair(ends);
    if (choice & 1) handshake_dial(&handshake, ends[0], &pass, (struct connect_request){0});
    else handshake_accept(&handshake, ends[0], &pass);
    if (choice & 2) ENSURE(write(ends[1], "gradsync", MAGIC_BYTES) == MAGIC_BYTES);
    while (input.size && handshake_step(&handshake, admit, NULL) == OUTCOME_PENDING) {
        size_t bytes = min_size(input.size, 1 + (choice >> 2));
        take(&input, piece, bytes);
        ENSURE(write(ends[1], piece, bytes) == (ssize_t)bytes);
    }
    shutdown(ends[1], SHUT_WR);
    while (handshake_step(&handshake, admit, NULL) == OUTCOME_PENDING) continue;
    char why[CAUSE_TEXT_MAX];
    ENSURE(handshake.outcome != OUTCOME_ADMITTED && *handshake_explain(&handshake, why));
    close(ends[0]), close(ends[1]);
}

/* A letter of the meeting, a sign from a store, and a node list. */
void fuzz_meeting(struct input input) {
    int ends[2];
    open_pair(ends);
    ENSURE(write(ends[1], input.data, input.size) >= 0);
    close(ends[1]);
    struct letter letter;
    struct claim claim;
    struct deadline deadline = deadline_in(10 * NS_PER_S);
    while (meeting_read(ends[0], &letter, &claim, sizeof claim, &deadline) == GSYNC_OK)
        ENSURE(letter.status != GSYNC_OK || letter.bytes <= sizeof claim);
    close(ends[0]);

    char list[2 * HOST_TEXT_MAX] = "", host[HOST_TEXT_MAX], text[ADDRESS_TEXT_MAX];
    take(&(struct input){input.data, input.size}, list, sizeof list - 1);
    if (launcher_first_node(list, host) == GSYNC_OK) ENSURE(*host && strlen(host) <= strlen(list));

    struct unique_id posted, sign;
    struct sockaddr_storage raw;
    take(&input, &posted, sizeof posted);
    if (!store_parse_sign(&posted, sizeof posted, &sign)) return;
    for (int i = 0; i < sign.addresses.count; i++)
        ENSURE(address_to_raw(&sign.addresses.at[i], &raw) <= sizeof raw &&
               *address_format(&sign.addresses.at[i], text));
}

/* Small fields, so that most notices are well formed and reach the code that acts on them. */
static void write_likely_notice(struct input *input, int fd) {
    uint8_t fields[8], text[256];
    take(input, fields, sizeof fields);
    struct control_message notice = {fields[0] % NOTICE_KINDS,
                                     fields[1] % 8,
                                     fields[2] % MEMBERS,
                                     fields[3] % MEMBERS - 1,
                                     fields[4] % 8 - 2,
                                     fields[5],
                                     fields[6] % 2,
                                     fields[7] % 16,
                                     {0}};
    notice.call = (struct call_signature){
        .number = fields[7] >> 6, .kind = fields[1], .dtype = fields[2], .op = fields[3]};
    take(input, text, notice.text_bytes);
    ENSURE(write(fd, &notice, sizeof notice) > 0 && write(fd, text, notice.text_bytes) >= 0);
}

static void check_watch(struct health *health) {
    if (health_error(health) != GSYNC_OK)
        ENSURE(gsync_last_error_rank() >= 0 && gsync_last_error_rank() < health->size);
    health_destroy(health);
}

/* Member 0 of a job with no thread hears the input from member 1, and may pass it on to member 2. */
void fuzz_notices(struct input input) {
    struct job *job;
    struct health *health, *later;
    int ends[2][2];
    ENSURE(job_allocate(&(struct bootstrap_config){.size = MEMBERS, .launch_size = MEMBERS}, &job) ==
           GSYNC_OK);
    ENSURE(health_create(job, GROUP, (int[]){3, 0, 1}, 3, 1000, NULL, &health) == GSYNC_OK);
    health->state->stalled.number = 1;
    for (int i = 0; i < 2; i++) open_pair(ends[i]), link_add(job, 1 + i, &ends[i][0]);

    bool raw = take_byte(&input) & 1;
    if (raw) ENSURE(write(ends[0][1], input.data, input.size) >= 0);
    for (int count = 0; !raw && input.size && count < 40; count++) write_likely_notice(&input, ends[0][1]);
    shutdown(ends[0][1], SHUT_WR);
    while (!job->links[0]->ended) link_read(job, job->links[0]);

    ENSURE(health_create(job, GROUP + 1, (int[]){0, 2}, 2, 1000, NULL, &later) == GSYNC_OK);
    check_watch(later);
    check_watch(health);
    job_release(job);
    close(ends[0][1]), close(ends[1][1]);
}
