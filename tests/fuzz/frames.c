/* Data frames: with checksums on, a frame that is accepted is the one that was sent. */
#include <errno.h>

#include "base/types.h"
#include "fuzz.h"
#include "transport/frame.h"

enum { PAYLOAD_MAX = 256 };

struct tape {
    struct link link;
    size_t length, position, step;
    char bytes[sizeof(struct frame_header) + PAYLOAD_MAX];
};

static ssize_t move_tape(struct link *link, enum direction direction, const struct iovec *parts, int count) {
    struct tape *tape = (struct tape *)link;
    size_t moved = 0;
    for (int i = 0; i < count; i++) {
        size_t bytes =
            min_size(parts[i].iov_len, min_size(tape->step - moved, tape->length - tape->position));
        if (direction == OUTGOING) memcpy(tape->bytes + tape->position, parts[i].iov_base, bytes);
        else memcpy(parts[i].iov_base, tape->bytes + tape->position, bytes);
        tape->position += bytes, moved += bytes;
    }
    return moved ? (ssize_t)moved : -ENODATA;
}

static enum frame_state pass(struct frame_transfer transfer, char *payload, size_t bytes, size_t cut) {
    struct iovec parts[3];
    transfer.parts = parts;
    transfer.count = 1;
    if (cut > 0) parts[transfer.count++] = (struct iovec){payload, cut};
    if (cut < bytes) parts[transfer.count++] = (struct iovec){payload + cut, bytes - cut};
    frame_begin(&transfer);
    enum frame_state state;
    while ((state = frame_advance(&transfer)) == FRAME_MOVING) continue;
    char text[CALL_TEXT_MAX];
    if (state == FRAME_MISMATCH) call_describe(&transfer.header.call, text);
    ENSURE(state != FRAME_DONE || call_equal(&transfer.header.call, transfer.call));
    return state;
}

void fuzz_frames(struct input input) {
    static const struct transport TAPE = {.move = move_tape};
    struct tape tape = {{&TAPE}, sizeof tape.bytes, 0, 1 + take_byte(&input), ""};
    struct call_signature call = {.number = 412, .count = 1000, .kind = CALL_ALLREDUCE};
    struct frame_transfer transfer = {&tape.link, OUTGOING, take_byte(&input) & 1, .call = &call};
    size_t bytes = take_byte(&input), cut = take_byte(&input) % (bytes + 1), lost = take_byte(&input) / 128;
    char sent[PAYLOAD_MAX], *received = malloc(bytes + (bytes == 0));
    for (size_t i = 0; i < bytes; i++) sent[i] = (char)(i * 7);
    ENSURE(received && pass(transfer, sent, bytes, 0) == FRAME_DONE);

    tape.length = tape.position - lost;
    tape.position = 0;
    apply_edits(input, tape.bytes, tape.length);
    transfer.direction = INCOMING;
    bool done = pass(transfer, received, bytes, cut) == FRAME_DONE;
    ENSURE(lost ? !done : done || input.size >= 3);
    if (done && transfer.checksum) ENSURE(memcmp(sent, received, bytes) == 0);
    free(received);
}
