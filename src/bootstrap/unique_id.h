#ifndef BOOTSTRAP_UNIQUE_ID_H
#define BOOTSTRAP_UNIQUE_ID_H

#include "net/address.h"
#include "net/secret.h"

/* Like NCCL's unique id, this says where the root of a rendezvous listens. It also holds a random token, from
 * which the rendezvous's key is derived. It is stored and sent as it lies in memory. */
struct unique_id {
    uint8_t token[KEY_BYTES];
    struct address_list addresses;
};

#endif
