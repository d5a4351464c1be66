#ifndef BOOTSTRAP_SIGN_H
#define BOOTSTRAP_SIGN_H

#include "bootstrap/address.h"
#include "bootstrap/secret.h"

/* Where a meeting is, and the random token that its key is derived from. Travels as it is. */
struct sign {
    uint8_t token[KEY_BYTES];
    struct addresses addresses;
};

#endif
