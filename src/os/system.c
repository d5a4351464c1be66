#include "os/system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/clock.h"

bool system_read_field(const char *path, const char *key, char value[SYSTEM_TEXT_MAX]) {
    FILE *file = fopen(path, "re");
    if (!file) return false;
    bool found = false;
    while (!found && fgets(value, SYSTEM_TEXT_MAX, file)) found = strncmp(value, key, strlen(key)) == 0;
    fclose(file);
    if (!found) return false;
    value[strcspn(value, "\n")] = 0;
    const char *colon = strchr(value, ':');
    if (colon) memmove(value, colon + 1 + strspn(colon + 1, " "), strlen(colon + strspn(colon + 1, " ")));
    return true;
}

uint64_t system_read_number(const char *path, const char *key) {
    char value[SYSTEM_TEXT_MAX];
    return system_read_field(path, key, value) ? strtoull(value, NULL, 10) : 0;
}

bool system_boot_id(char text[SYSTEM_TEXT_MAX]) {
    return system_read_field("/proc/sys/kernel/random/boot_id", "", text);
}

bool system_cpu_model(char text[SYSTEM_TEXT_MAX]) {
    return system_read_field("/proc/cpuinfo", "model name", text);
}

int64_t system_boot_clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

int system_cpu_mhz(void) {
    int highest =
        (int)(system_read_number("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq", "") / 1000);
    return highest ? highest : (int)system_read_number("/proc/cpuinfo", "cpu MHz");
}

int system_tcp_retries(void) { return (int)system_read_number("/proc/sys/net/ipv4/tcp_retries2", ""); }

uint64_t system_memory_available(void) {
    uint64_t bytes = system_read_number("/proc/meminfo", "MemAvailable") * 1024;
    return bytes ? bytes : (uint64_t)sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

uint64_t system_memory_and_swap(void) {
    struct sysinfo host;
    return sysinfo(&host) == 0 ? ((uint64_t)host.totalram + host.totalswap) * host.mem_unit : UINT64_MAX;
}
