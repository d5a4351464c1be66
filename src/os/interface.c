#include "os/interface.h"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

/* A socket of either family may carry IPv4, so every address is compared in its IPv6 form. */
static struct in6_addr as_ipv6(const struct sockaddr *address) {
    struct in6_addr ip = {0};
    if (address->sa_family == AF_INET6) ip = ((const struct sockaddr_in6 *)address)->sin6_addr;
    if (address->sa_family != AF_INET) return ip;
    ip.s6_addr16[5] = UINT16_MAX;
    ip.s6_addr32[3] = ((const struct sockaddr_in *)address)->sin_addr.s_addr;
    return ip;
}

static bool find_interface(int socket, char name[IF_NAMESIZE]) {
    struct sockaddr_storage local = {0};
    struct ifaddrs *all;
    if (getsockname(socket, (struct sockaddr *)&local, &(socklen_t){sizeof local}) != 0 ||
        getifaddrs(&all) != 0)
        return false;
    struct in6_addr wanted = as_ipv6((struct sockaddr *)&local);
    for (const struct ifaddrs *each = all; each && !*name; each = each->ifa_next)
        if (each->ifa_addr && memcmp(as_ipv6(each->ifa_addr).s6_addr, wanted.s6_addr, sizeof wanted) == 0)
            snprintf(name, IF_NAMESIZE, "%s", each->ifa_name);
    freeifaddrs(all);
    return *name;
}

uint32_t interface_megabits(int socket) {
    struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
    struct ifreq request = {.ifr_data = (char *)&settings};
    if (!find_interface(socket, request.ifr_name) || ioctl(socket, SIOCETHTOOL, &request) != 0) return 0;
    uint32_t megabits = ethtool_cmd_speed(&settings);
    return megabits == (uint32_t)SPEED_UNKNOWN ? 0 : megabits;
}
