/* How much processor this process may use. */
#ifndef OS_CPU_H
#define OS_CPU_H

/* The tightest CPU quota of this process's control groups, in cores; infinite if there is none. */
double cpu_quota(void);

/* The same, for the hierarchy mounted at `mount` and the membership list `list`. */
double cpu_quota_in(const char *mount, const char *list);

/* Threads that can run at once: the allowed cores, or the quota if that is less. At least 1. */
int cpu_usable(void);

/* Tells the core that this is a spin loop. */
static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
