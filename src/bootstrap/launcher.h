/* What the program that started this process says about the job. */
#ifndef BOOTSTRAP_LAUNCHER_H
#define BOOTSTRAP_LAUNCHER_H

#include "net/address.h"

/* A store that the launcher itself runs. */
enum launcher_store { STORE_NONE, STORE_TORCHRUN, STORE_PMI, STORE_PMIX };

struct launcher_info {
    const char *name; /* for people; NULL with no launcher */
    int rank, size;   /* a size of 0: no launcher */
    bool one_host;    /* it says that all ranks are on this host */
    bool many_hosts;  /* it says that they are not */
    enum launcher_store store;
    char first_host[HOST_TEXT_MAX]; /* where rank 0 runs, or "" */
    char id[HOST_TEXT_MAX];         /* tells this launch from others, or "" */
};

gsync_status launcher_read(struct launcher_info *launch);

/* The first name of a Slurm node list: "gpu[07-09,12],cpu3" gives "gpu07". */
gsync_status launcher_first_node(const char *list, char host[HOST_TEXT_MAX]);

#endif
