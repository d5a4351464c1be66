#include "campaign/run.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/holdings.h"
#include "support/hosts.h"

#define SCRATCH "/dev/shm"

static const int64_t HANG_NS = 60 * NS_PER_S, MISHAP_NS = 150 * NS_PER_MS;

struct site {
    struct hosts *hosts;
    pid_t keepers[HOSTS];
    struct board *board;
    char board_path[64];
    int runs;

    /* Of the present run. */
    const struct script *script;
    pid_t children[RANKS_MOST]; /* the ranks, or one mpirun */
    int child_count;
    int ranks[RANKS_MOST]; /* a pidfd for each, or -1 before it is ready */
};

static pid_t fork_onto(const struct site *site, int host) {
    fflush(NULL);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    hosts_enter(site->hosts, host);
    return 0;
}

/* Returns once it is on its host. */
static pid_t start_keeper(const struct site *site, int host) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t keeper = fork_onto(site, host);
    close(ends[1]);
    if (keeper == 0) _exit(pause());
    CHECK(read(ends[0], &(char){0}, 1) == 0);
    close(ends[0]);
    return keeper;
}

struct site *site_open(void) {
    struct site *site = calloc(1, sizeof *site);
    CHECK(site);
    site->hosts = hosts_create(HOSTS);
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    for (int host = 0; host < HOSTS; host++) site->keepers[host] = start_keeper(site, host);
    int fd = memfd_create("board", MFD_CLOEXEC);
    CHECK(ftruncate(fd, sizeof *site->board) == 0);
    site->board = mmap(NULL, sizeof *site->board, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(site->board != MAP_FAILED);
    snprintf(site->board_path, sizeof site->board_path, "/proc/%d/fd/%d", getpid(), fd);
    return site;
}

void site_close(struct site *site) {
    for (int host = 0; host < HOSTS; host++) {
        kill(site->keepers[host], SIGKILL);
        waitpid(site->keepers[host], NULL, 0);
    }
    hosts_destroy(site->hosts);
    free(site);
}

bool way_is_installed(enum way way) {
    return way < WAY_MPICH || access(way == WAY_MPICH ? MPIRUN_MPICH : MPIRUN_OPENMPI, X_OK) == 0;
}

static void export_number(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 1);
}

/* Each MPI is made to use TCP over IPv4, where faults strike. What it prints then is of no interest. */
static void exec_mpirun(const struct site *site) {
    char size[16];
    snprintf(size, sizeof size, "%d", site->script->size);
    int nowhere = open("/dev/null", O_RDWR);
    for (int fd = 0; fd <= STDERR_FILENO; fd++) dup2(nowhere, fd);
    if (site->script->way == WAY_MPICH)
        execlp("env", "env", "MPIR_CVAR_NOLOCAL=1", "UCX_TLS=self,tcp", "UCX_NET_DEVICES=eth0", MPIRUN_MPICH,
               "-n", size, RANK_PROGRAM, site->board_path, (char *)NULL);
    else
        execlp("env", "env", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=eth0",

               "OMPI_MCA_btl_tcp_disable_family=6", "OMPI_MCA_odls_base_sigkill_timeout=0", MPIRUN_OPENMPI,
               "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", size, RANK_PROGRAM,
               site->board_path, (char *)NULL);
}

/* Each run has a port of its own, since a cut can leave the last one's connections half closed. */
_Noreturn static void become_child(const struct site *site, int rank) {
    setenv("MASTER_ADDR", hosts_address(site->hosts, site->script->host_of[0]), 1);
    export_number("MASTER_PORT", 10000 + site->runs % 10000);
    setenv("GRADSYNC_SECRET", "the secret of the campaign", 1);
    setenv("TMPDIR", SCRATCH, 1);
    CHECK(chdir(SCRATCH) == 0);
    if (uses_mpi(site->script)) {
        exec_mpirun(site);
    } else {
        export_number("RANK", rank);
        export_number("WORLD_SIZE", site->script->size);
        execl(RANK_PROGRAM, RANK_PROGRAM, site->board_path, (char *)NULL);
    }
    _exit(1);
}

static void launch(struct site *site) {
    const struct script *script = site->script;
    *site->board = (struct board){.script = *script};
    memcpy(site->board->keepers, site->keepers, sizeof site->keepers);
    memset(site->ranks, -1, sizeof site->ranks);
    CHECK(mount("none", SCRATCH, "tmpfs", 0, NULL) == 0);
    site->child_count = uses_mpi(script) ? 1 : script->size;
    for (int i = 0; i < site->child_count; i++)
        if ((site->children[i] = fork_onto(site, script->host_of[i])) == 0) become_child(site, i);
}

static bool has_ended(struct site *site, int rank) {
    const struct report *report = &site->board->reports[rank];
    if (report->stage == STAGE_UNBORN) return *report->violation;
    if (site->ranks[rank] < 0) site->ranks[rank] = (int)syscall(SYS_pidfd_open, report->pid, 0);
    return site->ranks[rank] < 0 || poll(&(struct pollfd){site->ranks[rank], POLLIN, 0}, 1, 0) == 1;
}

static void signal_rank(const struct site *site, int rank, int number) {
    syscall(SYS_pidfd_send_signal, site->ranks[rank], number, NULL, 0);
}

/* Whether each rank but `spared` reaches `stage`, or ends, in time. */
static bool await_stage(struct site *site, enum stage stage, int spared) {
    int64_t deadline = clock_ns() + HANG_NS;
    for (int rank = 0; rank < site->script->size; rank++)
        while (rank != spared && (site->board->reports[rank].stage < stage) > has_ended(site, rank)) {
            if (clock_ns() > deadline) return false;
            clock_sleep(stage == STAGE_DONE ? 2 * NS_PER_MS : NS_PER_MS / 4);
        }
    return true;
}

/* Applies `action` to the packets that come to the victim's host and, with `both_ways`, that leave it.
 * Ranks of one host talk through loopback, and by its other address, which leaves mpirun alone. */
static void filter(const struct site *site, const char *action, bool both_ways) {
    int host = site->script->host_of[site->script->victim];
    const char *which = site->script->way == WAY_OPENMPI ? "" : "iifname != lo";
    hosts_shell(site->hosts, host,
                "nft 'add table ip fault; add chain ip fault in { type filter hook input priority 0; };"
                " add rule ip fault in ip daddr %s %s %s'",
                hosts_address(site->hosts, host), which, action);
    if (both_ways) hosts_cut(site->hosts, host);
}

static void mend(const struct site *site) {
    int host = site->script->host_of[site->script->victim];
    hosts_shell(site->hosts, host, "nft flush ruleset");
    hosts_mend(site->hosts, host);
}

static void strike(const struct site *site) {
    const struct script *script = site->script;
    char action[160] = "drop";
    int bit = 8 * script->strength;
    if (script->fault == FAULT_LOSS)
        snprintf(action, sizeof action, "numgen random mod 100 < %d drop", script->strength);
    /* Between namespaces nobody verifies TCP's own checksum. One byte may miss, so more follow. */
    if (script->fault == FAULT_CORRUPT)
        snprintf(action, sizeof action,
                 "meta l4proto tcp tcp flags & syn == 0 ip length > %d limit rate 4/second burst 1 packets "
                 "@th,%d,8 set @th,%d,8 ^ 0x10",
                 20 + script->strength, bit, bit);
    if (script->fault >= FAULT_CUT)
        filter(site, action, script->fault <= FAULT_FLICKER && script->way != WAY_OPENMPI);
    else signal_rank(site, script->victim, script->fault == FAULT_KILL ? SIGKILL : SIGSTOP);
}

static void relent(const struct site *site) {
    if (site->script->fault >= FAULT_CUT) mend(site);
    else signal_rank(site, site->script->victim, SIGCONT);
}

/* Returns whether the ranks finished. A stopped rank is woken last, and must then find that it is out. */
static bool play(struct site *site, struct observation *seen) {
    const struct script *script = site->script;
    if (!await_stage(site, script->early ? STAGE_READY : STAGE_FORMED, -1)) return false;
    clock_sleep(script->delay_ns);
    seen->struck_at = clock_ns();
    strike(site);
    bool finished = true;
    if (is_harmless(script->fault)) clock_sleep(MISHAP_NS);
    else finished = await_stage(site, STAGE_DONE, script->fault == FAULT_STOP ? script->victim : -1);
    relent(site);
    site->board->enough = is_harmless(script->fault);
    return finished && await_stage(site, STAGE_DONE, -1);
}

static void dismiss(struct site *site, struct observation *seen) {
    site->board->dismissed = true;
    int64_t deadline = clock_ns() + (seen->hung ? 0 : HANG_NS);
    for (int rank = 0; rank < site->script->size; rank++) {
        while (!has_ended(site, rank) && clock_ns() < deadline) clock_sleep(NS_PER_MS);
        seen->hung |= !has_ended(site, rank);
        signal_rank(site, rank, SIGKILL);
        close(site->ranks[rank]);
    }
    for (int i = 0; i < site->child_count; i++) {
        int status;
        if (seen->hung) kill(site->children[i], SIGTERM);
        CHECK(waitpid(site->children[i], &status, 0) > 0);
        bool excused = uses_mpi(site->script)
                           ? !is_harmless(site->script->fault)
                           : site->script->fault == FAULT_KILL && i == site->script->victim;
        seen->crashed |= status != 0 && !excused;
    }
}

const struct board *site_run(struct site *site, const struct script *script, struct observation *seen) {
    site->script = script;
    site->runs++;
    *seen = (struct observation){0};
    launch(site);
    seen->hung = !play(site, seen);
    dismiss(site, seen);
    seen->files_left = entries_in(SCRATCH);
    CHECK(umount2(SCRATCH, MNT_DETACH) == 0);
    return site->board;
}
