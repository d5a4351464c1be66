/* What the kernel says about this host. */
#ifndef OS_SYSTEM_H
#define OS_SYSTEM_H

#include <stdbool.h>
#include <stdint.h>

enum { SYSTEM_TEXT_MAX = 256 };

/* These read a file of /proc or /sys, for the other files of this folder. They find its first line that
 * starts with `key`, and the value is what follows that line's colon, or the whole line if it has none. If
 * there is no such line, they return false and 0. */
bool system_read_field(const char *path, const char *key, char value[SYSTEM_TEXT_MAX]);
uint64_t system_read_number(const char *path, const char *key);

/* Both return false if the kernel does not say. The boot id is the same in all containers of a host. */
bool system_boot_id(char text[SYSTEM_TEXT_MAX]);
bool system_cpu_model(char text[SYSTEM_TEXT_MAX]);

/* Unlike clock_ns, this clock also runs while the machine is suspended. */
int64_t system_boot_clock_ns(void);

/* Returns 0 if the kernel does not say. */
int system_cpu_mhz(void);

/* How often TCP retransmits before it ends a connection. Returns 0 if the kernel does not say. */
int system_tcp_retries(void);

/* The bytes that can be allocated without swapping. */
uint64_t system_memory_available(void);

/* The bytes of memory and swap together, or UINT64_MAX if the kernel does not say. */
uint64_t system_memory_and_swap(void);

#endif
