/* Everything that a rank knows before it has met the others: its config, the launcher's variables and
 * the settings, checked and merged. */
#ifndef BOOTSTRAP_CONFIG_H
#define BOOTSTRAP_CONFIG_H

#include <gradsync/group.h>
#include <net/if.h>

#include "base/settings.h"
#include "bootstrap/launcher.h"
#include "bootstrap/unique_id.h"
#include "net/resolver.h"
#include "net/socket.h"

enum way {
    WAY_ADDRESS,        /* at `master` and `port` */
    WAY_STORE,          /* by a sign in the program's store */
    WAY_FILE,           /* by a sign in `file` */
    WAY_LAUNCHER_STORE, /* by a sign in the launcher's store */
    WAY_INVITED         /* by `sign`: a running job takes ranks back */
};

enum { TERMS = 7, PORT_CHOICES = 4 };

struct bootstrap_config {
    int rank, size;
    int chair;                    /* the rank that hosts the meeting */
    int launch_rank, launch_size; /* rank and size at the launch */
    uint32_t version;
    int64_t terms[TERMS]; /* the settings that all ranks must share */
    int64_t timeout_ns, silence_ns;

    enum way way;
    bool one_host;
    bool may_rejoin; /* ranks may come to the meeting and go again */
    char master[HOST_TEXT_MAX];
    int port; /* 0: derived from the job's id */
    gsync_store store;
    enum launcher_store launcher_store;
    char file[SETTING_TEXT_MAX];
    uint64_t file_id; /* the same however the path is spelt */
    struct unique_id sign;

    struct job_key pass;
    enum secrecy secrecy;
    char interface[IF_NAMESIZE];
    struct port_range ports;
};

gsync_status bootstrap_read(const gsync_group_config *config, struct bootstrap_config *plan);

static inline bool is_chair(const struct bootstrap_config *plan) { return plan->rank == plan->chair; }

/* The setting behind terms[term]. */
const struct setting *bootstrap_term(int term);

/* The same for all ranks of a launch, restarted ones too. Jobs may share a secret and a job id, but hardly
 * their meeting place as well. */
uint64_t bootstrap_launch_id(const struct bootstrap_config *plan);

enum { USE_MEETING = -1 };

/* A port that all ranks compute alike, for the meeting or for the door of the seat `use`. It may be taken,
 * so there are PORT_CHOICES of them. */
int bootstrap_derived_port(const struct bootstrap_config *plan, int use, int choice);

/* For WAY_ADDRESS: the ports that the meeting may be at, and 0 past the last; and the chair's addresses,
 * by lookup_try. */
int bootstrap_master_port(const struct bootstrap_config *plan, int choice);
gsync_status bootstrap_find_master(const struct bootstrap_config *plan, struct lookup *lookup,
                                   struct addresses *found);

#endif
