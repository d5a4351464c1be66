/* A libnccl.so.2 that moves no data. It records its calls, and stalls where the test tells it to. */
#ifndef EXCHANGE_SCRIPTED_NCCL_H
#define EXCHANGE_SCRIPTED_NCCL_H

#include <stdatomic.h>

#include "exchange/nccl_api.h"

struct nccl_script {
    atomic_bool stall_calls; /* a call stays in progress */
    atomic_bool stall_end;   /* destroying or aborting blocks */
    atomic_uint error;       /* the communicator's */

    struct nccl_id id;
    int ranks, rank;
    struct nccl_record {
        const void *send, *recv;
        size_t count;
        int type, op_or_root;
    } last;
    atomic_int aborted, destroyed;
};

extern struct nccl_script nccl_script;

#endif
