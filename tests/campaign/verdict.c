#include "campaign/verdict.h"

#include <stdio.h>

/* The survivors that the rule of the majority lets `rank` go on with; 0 if there are too few. */
static int expected_survivors(const struct script *script, int rank) {
    if (script->fault == FAULT_KILL) return script->size - 1;
    int count = 0;
    bool has_lowest = false;
    for (int other = 0; other < script->size; other++) {
        const int *hosts = script->host_of;
        int struck = hosts[script->victim];
        bool together = script->fault == FAULT_STOP ? other != script->victim
                                                    : (hosts[other] == struck) == (hosts[rank] == struck);
        count += together;
        has_lowest |= together && other == 0;
    }
    return 2 * count + has_lowest > script->size ? count : 0;
}

static bool all_formed(const struct board *board) {
    for (int rank = 0; rank < board->script.size; rank++)
        if (!board->reports[rank].formed) return false;
    return true;
}

static const char *judge_loss_of_rank(const struct script *script, int rank, const struct report *report) {
    if (script->fault == FAULT_STOP && rank == script->victim)
        return report->survivors && expected_survivors(script, rank) ? "a rank that was given up went on"
                                                                     : NULL;
    int struck = script->host_of[script->victim];
    bool named = script->fault != FAULT_CUT
                     ? report->blamed == script->victim
                     : report->blamed >= 0 &&
                           (script->host_of[report->blamed] == struck) != (script->host_of[rank] == struck);
    if (report->status != GSYNC_ERR_PEER || !named) return "the error does not name a lost rank";
    return report->survivors == expected_survivors(script, rank) ? NULL : "the wrong ranks went on";
}

static const char *judge_rank(const struct board *board, int rank) {
    const struct script *script = &board->script;
    const struct report *report = &board->reports[rank];
    if (*report->violation) return "a result was wrong, or something was not released";
    if (script->fault == FAULT_KILL && rank == script->victim) return NULL;
    /* MPI may end the whole job when it loses a rank, or when its own headers are damaged. */
    if (report->stage != STAGE_DONE)
        return uses_mpi(script) && !is_harmless(script->fault) ? NULL : "a rank crashed";
    if (is_harmless(script->fault))
        return report->status == GSYNC_OK && report->calls > 0 ? NULL : "a passing fault failed a call";
    if (report->status == GSYNC_OK) return "a fault went unnoticed";
    if (!all_formed(board) || uses_mpi(script) || script->fault == FAULT_CORRUPT) return NULL;
    return judge_loss_of_rank(script, rank, report);
}

const char *verdict(const struct board *board, const struct observation *seen) {
    const char *broken = NULL;
    for (int rank = 0; rank < board->script.size && !broken && !seen->hung; rank++)
        broken = judge_rank(board, rank);
    if (broken) return broken;
    if (seen->hung) return "a rank hung";
    if (seen->crashed) return "a process ended badly";
    return seen->files_left && !uses_mpi(&board->script) ? "files were left behind" : NULL;
}

void verdict_explain(const struct board *board, const char *broken) {
    const struct script *script = &board->script;
    printf("seed %llu: %s: %s of rank %d on %s%s, strength %d, algorithm %s\n",
           (unsigned long long)script->seed, broken, FAULT_NAMES[script->fault], script->victim,
           WAY_NAMES[script->way], script->early ? ", while forming" : "", script->strength,
           gsync_algorithm_name(script->config.algorithm));
    for (int rank = 0; rank < script->size; rank++) {
        const struct report *report = &board->reports[rank];
        printf("    rank %d on host %d, stage %d, %llu calls, %s: %s; went on with %d: %s%s\n", rank,
               script->host_of[rank], report->stage, (unsigned long long)report->calls,
               gsync_status_name(report->status), report->error, report->survivors, report->later_error,
               report->violation);
    }
    fflush(stdout);
}
