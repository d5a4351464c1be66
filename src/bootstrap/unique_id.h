#ifndef BOOTSTRAP_UNIQUE_ID_H
#define BOOTSTRAP_UNIQUE_ID_H

#include "net/address.h"
#include "net/secret.h"

/* Where a meeting is, and the random token that its key is derived from. Travels as it is. */
struct unique_id {
    uint8_t token[KEY_BYTES];
    struct address_list addresses;
};

#endif
