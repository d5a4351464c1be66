#include "run/supervise.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/types.h"
#include "failure.h"

/* After a failure the other ranks get a moment to notice and say so themselves. Once told to stop, they get
 * the launch's grace period to save their work, or to leave the job. When all have ended, what they started
 * gets a moment to finish its output. */
#define NOTICE_NS NS_PER_S
#define DRAIN_NS (200 * NS_PER_MS)
#define NEVER INT64_MAX

enum { EXIT_SIGNALLED = 128 };

enum supervisor_phase { RUNNING, FAILED, TOLD_TO_STOP, KILLED };

struct supervisor {
    const struct launch_config *launch;
    struct child *children;
    struct pollfd *polled; /* two for each child, then the signals */
    int running;
    enum supervisor_phase phase;
    int64_t deadline; /* of the phase */
    int status;       /* the job's, so far */
    bool any_succeeded;
    int interruption; /* the signal that ended the job, or 0 */
};

static sigset_t handled_signals(void) {
    static const int SIGNALS[] = {SIGCHLD, SIGINT,  SIGTERM, SIGHUP, SIGQUIT,
                                  SIGUSR1, SIGUSR2, SIGTSTP, SIGPIPE};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(SIGNALS); i++) sigaddset(&set, SIGNALS[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN)
        sigdelset(&set, SIGHUP); /* nohup */
    return set;
}

void supervise_hold_signals(sigset_t *previous_mask) {
    sigset_t handled = handled_signals();
    sigprocmask(SIG_BLOCK, &handled, previous_mask);
    /* If these stayed ignored, as a parent may leave them, children would be reaped unseen, or would ignore
     * the interrupt that we pass on. */
    signal(SIGCHLD, SIG_DFL);
    signal(SIGINT, SIG_DFL);
}

static void signal_all(const struct supervisor *self, int number) {
    for (int i = 0; i < self->launch->ranks; i++)
        if (self->children[i].pid) kill(-self->children[i].pid, number);
}

static void tell_to_stop(struct supervisor *self, int number) {
    signal_all(self, number);
    signal_all(self, SIGCONT);
    self->phase = TOLD_TO_STOP;
    self->deadline = clock_ns() + self->launch->grace_s * NS_PER_S;
}

static void kill_all(struct supervisor *self) {
    signal_all(self, SIGKILL);
    self->phase = KILLED;
    self->deadline = NEVER;
}

static void pass_deadline(struct supervisor *self) {
    output_end_line();
    if (self->phase == FAILED) {
        complain("stopping the other ranks");
        tell_to_stop(self, SIGTERM);
    } else {
        complain("killing the ranks that did not stop");
        kill_all(self);
    }
}

static const char *signal_name(int number) {
    switch (number) {
    case SIGABRT: return "SIGABRT";
    case SIGKILL: return "SIGKILL";
    case SIGSEGV: return "SIGSEGV";
    case SIGTERM: return "SIGTERM";
    default: return strsignal(number);
    }
}

static void report_failure(const struct supervisor *self, int index, const siginfo_t *end) {
    int rank = self->launch->first_rank + index;
    const char *noun = launch_noun(self->launch);
    const char *sequel = self->launch->keep_going && self->running > 0 ? "; the others go on" : "";
    output_end_line();
    if (end->si_code == CLD_EXITED)
        complain("%s %d (pid %d) exited with status %d%s", noun, rank, end->si_pid, end->si_status, sequel);
    else
        complain("%s %d (pid %d) was killed by signal %d (%s)%s", noun, rank, end->si_pid, end->si_status,
                 signal_name(end->si_status), sequel);
}

static void note_end(struct supervisor *self, int index, const siginfo_t *end) {
    if (self->phase >= TOLD_TO_STOP) return;
    int status = end->si_code == CLD_EXITED ? end->si_status : EXIT_SIGNALLED + end->si_status;
    if (status == 0) {
        /* With --keep-going, the job succeeds if survivors finish after other ranks have failed. */
        if (self->launch->keep_going && !self->any_succeeded) self->status = 0;
        self->any_succeeded = true;
        return;
    }
    report_failure(self, index, end);
    if (self->status == 0) self->status = status;
    if (self->phase == RUNNING && !self->launch->keep_going) {
        self->phase = FAILED;
        self->deadline = clock_ns() + NOTICE_NS;
    }
}

/* Until it is reaped, an ended child keeps its process group's number from being given to another. */
static void reap(struct supervisor *self, int index, const siginfo_t *end) {
    struct child *child = &self->children[index];
    bool succeeded = end->si_code == CLD_EXITED && end->si_status == 0;
    if (!succeeded || self->phase != RUNNING) kill(-child->pid, SIGKILL);
    waitpid(child->pid, NULL, 0);
    child->pid = 0;
    self->running--;
    for (int i = 0; i < 2; i++) output_forward(&child->output[i]);
    note_end(self, index, end);
}

/* Of ranks that end at the same moment, one that was killed is more likely the cause, so it comes first. */
static void reap_ended(struct supervisor *self) {
    for (int exits_too = 0; exits_too < 2; exits_too++)
        for (int i = 0; i < self->launch->ranks; i++) {
            siginfo_t end = {0};
            pid_t pid = self->children[i].pid;
            if (!pid || waitid(P_PID, pid, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || !end.si_pid) continue;
            if (exits_too || end.si_code != CLD_EXITED) reap(self, i, &end);
        }
}

static void interrupt(struct supervisor *self, int number) {
    /* A second Ctrl-C kills the ranks at once. Other signals do not, since `timeout` and the like send them
     * twice. */
    if (self->interruption && number == SIGINT) kill_all(self);
    if (self->interruption) return;
    self->interruption = number;
    tell_to_stop(self, number);
}

static void handle_signal(struct supervisor *self, int number) {
    switch (number) {
    case SIGCHLD: reap_ended(self); break;
    case SIGPIPE: break;
    case SIGUSR1:
    case SIGUSR2: signal_all(self, number); break;
    case SIGTSTP:
        signal_all(self, SIGSTOP);
        raise(SIGSTOP);
        signal_all(self, SIGCONT);
        break;
    default: interrupt(self, number);
    }
}

static struct rank_output *output_at(const struct supervisor *self, int index) {
    return &self->children[index / 2].output[index % 2];
}

static bool output_is_open(const struct supervisor *self) {
    for (int i = 0; i < 2 * self->launch->ranks; i++)
        if (output_at(self, i)->from >= 0) return true;
    return false;
}

static void handle_events(struct supervisor *self, int64_t deadline) {
    int outputs = 2 * self->launch->ranks;
    for (int i = 0; i < outputs; i++) self->polled[i] = (struct pollfd){output_at(self, i)->from, POLLIN, 0};
    int64_t left = deadline - clock_ns();
    struct timespec wait = clock_timespec(left > 0 ? left : 0);
    if (ppoll(self->polled, outputs + 1, deadline == NEVER ? NULL : &wait, NULL) <= 0) return;

    /* Backwards, so that a rank erases its bar on standard error before its next line of output. */
    for (int i = outputs - 1; i >= 0; i--)
        if (self->polled[i].revents) output_forward(output_at(self, i));
    struct signalfd_siginfo info;
    while (read(self->polled[outputs].fd, &info, sizeof info) > 0) handle_signal(self, (int)info.ssi_signo);
}

/* A shell stops its script after Ctrl-C only if the command died of that signal. */
static void die_of(int number) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &set, NULL);
}

int supervise(const struct launch_config *launch, struct child *children, int status) {
    struct supervisor self = {.launch = launch, .children = children, .deadline = NEVER, .status = status};
    for (int i = 0; i < launch->ranks; i++) self.running += children[i].pid != 0;
    sigset_t handled = handled_signals();
    int signals = signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC);
    if (signals < 0) die("cannot watch for signals: %s", strerror(errno));
    self.polled = allocate(2 * launch->ranks + 1, sizeof *self.polled);
    self.polled[2 * launch->ranks] = (struct pollfd){signals, POLLIN, 0};

    if (status != 0) kill_all(&self);
    while (self.running > 0) {
        if (clock_ns() >= self.deadline) pass_deadline(&self);
        handle_events(&self, self.deadline);
    }
    for (int64_t end = clock_ns() + DRAIN_NS; output_is_open(&self) && clock_ns() < end;)
        handle_events(&self, end);

    for (int i = 0; i < 2 * launch->ranks; i++) output_close(output_at(&self, i));
    free(self.polled);
    close(signals);
    if (self.interruption == SIGINT) die_of(SIGINT);
    return self.interruption ? EXIT_SIGNALLED + self.interruption : self.status;
}
