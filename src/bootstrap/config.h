/* Everything that a rank knows before it has met the others: its user, the launcher's variables and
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

enum rendezvous_method {
    VIA_ADDRESS,        /* at `master` and `port` */
    VIA_STORE,          /* by a sign in the program's store */
    VIA_FILE,           /* by a sign in `file` */
    VIA_LAUNCHER_STORE, /* by a sign in the launcher's store */
    VIA_INVITATION      /* by `sign`: a running job takes ranks back */
};

enum { SHARED_SETTINGS = 7, PORT_CHOICES = 4 };

struct bootstrap_config {
    int rank, size;
    int root;                     /* the rank that hosts the meeting */
    int launch_rank, launch_size; /* rank and size at the launch */
    uint32_t version;
    int64_t settings[SHARED_SETTINGS]; /* the settings that all ranks must share */
    int64_t timeout_ns, silence_ns;

    enum rendezvous_method method;
    bool one_host;
    bool may_rejoin; /* ranks may come to the meeting and go again */
    char master[HOST_TEXT_MAX];
    int port; /* 0: derived from the job's id */
    gsync_store store;
    enum launcher_store launcher_store;
    char file[SETTING_TEXT_MAX];
    uint64_t file_id; /* the same however the path is spelt */
    struct unique_id unique_id;

    struct job_key key;
    enum secrecy secrecy;
    char interface[IF_NAMESIZE];
    struct port_range ports;
};

gsync_status bootstrap_read(const gsync_group_config *user, struct bootstrap_config *config);

static inline bool is_root(const struct bootstrap_config *config) { return config->rank == config->root; }

/* The setting behind terms[term]. */
const struct setting *bootstrap_setting(int index);

/* The same for all ranks of a launch, restarted ones too. Jobs may share a secret and a job id, but hardly
 * their meeting place as well. */
uint64_t bootstrap_launch_id(const struct bootstrap_config *config);

enum { USE_RENDEZVOUS = -1 };

/* A port that all ranks compute alike, for the meeting or for the door of the seat `use`. It may be taken,
 * so there are PORT_CHOICES of them. */
int bootstrap_derived_port(const struct bootstrap_config *config, int use, int choice);

/* For VIA_ADDRESS: the ports that the meeting may be at, and 0 past the last; and the chair's addresses,
 * by resolver_try. */
int bootstrap_master_port(const struct bootstrap_config *config, int choice);
gsync_status bootstrap_find_master(const struct bootstrap_config *config, struct resolver *resolver,
                                   struct address_list *found);

#endif
