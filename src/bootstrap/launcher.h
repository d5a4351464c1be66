/* Reads what the launcher (torchrun, mpirun, srun, gradsync run and others) says about the job. Most say it
 * all in the environment, and a few have to be asked for the number of ranks. */
#ifndef BOOTSTRAP_LAUNCHER_H
#define BOOTSTRAP_LAUNCHER_H

#include "net/address.h"

/* The key-value store that the launcher itself runs, if any. */
enum launcher_store { STORE_NONE, STORE_TORCHRUN, STORE_PMI, STORE_PMIX };

struct launcher_info {
    const char *name; /* for messages; NULL with no launcher */
    int rank, size;   /* the size is 0 with no launcher */
    bool one_host;    /* the launcher says that all ranks are on this host */
    bool many_hosts;  /* the launcher says that they are not */
    enum launcher_store store;
    char first_host[HOST_TEXT_MAX]; /* where rank 0 runs, or "" */
    char id[HOST_TEXT_MAX];         /* tells this launch from others, or "" */
};

/* It fails if the process is one of several and no group can be formed from what is known. */
gsync_status launcher_read(struct launcher_info *launch);

/* Extracts the first name of a Slurm node list: "gpu[07-09,12],cpu3" gives "gpu07". */
gsync_status launcher_first_node(const char *list, char host[HOST_TEXT_MAX]);

#endif
