/* A network switch that holds every packet for half a round trip, since not every kernel has tc's
 * netem. slownet builds and starts it.
 *
 *   delay-switch RTT_MS NAMESPACE_FILE...
 *
 * It gives each network namespace a TUN device called eth0, and then prints "ready". The host in
 * the nth namespace must take an IPv4 address that ends in n. The switch ends when its parent does,
 * and the devices go with it. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <malloc.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    MAX_HOSTS = 254,
    MAX_RTT_MS = 10000,
    /* A frame is a virtio header and then an IP packet. These are offsets in one. */
    IP_HEADER = sizeof(struct virtio_net_hdr),
    DESTINATION_HOST = IP_HEADER + offsetof(struct iphdr, daddr) + 3,
    MIN_FRAME = IP_HEADER + sizeof(struct iphdr),
    MAX_FRAME = IP_HEADER + IP_MAXPACKET,
    /* Frames read from one host at a time, so that a busy host cannot make others' frames late. */
    READS_PER_TURN = 16
};

typedef struct frame {
    struct frame *next;
    double arrival; /* when its destination is to get it */
    size_t size;
    uint8_t bytes[];
} frame;

typedef struct network {
    struct pollfd devices[MAX_HOSTS];
    int hosts;
    double delay; /* one way, in seconds */
    /* The frames in flight. All have the same delay, so they arrive in the order they were sent. */
    frame *oldest;
    frame *newest;
} network;

static void require(bool holds, const char *what) {
    if (!holds) {
        fputs("delay-switch: ", stderr);
        perror(what);
        exit(1);
    }
}

/* Leaves this process in that namespace. The descriptor that it returns works from any other. */
static int add_device(const char *namespace_file) {
    int space = open(namespace_file, O_RDONLY);
    require(space >= 0 && setns(space, CLONE_NEWNET) == 0, namespace_file);
    close(space);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    require(device >= 0, "/dev/net/tun");
    struct ifreq interface = {.ifr_name = "eth0", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    require(ioctl(device, TUNSETIFF, &interface) == 0, "making a TUN device");
    /* With these offloads, TCP hands over up to 64 KiB at once, with no checksum. The virtio header
     * tells the receiving kernel so, and nothing ever has to split or sum the packet. */
    require(ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO_ECN) == 0,
            "turning on segmentation offload");
    return device;
}

static bool has_destination(const network *net, const frame *sent) {
    return sent->size >= MIN_FRAME && sent->bytes[IP_HEADER] >> 4 == IPVERSION &&
           sent->bytes[DESTINATION_HOST] >= 1 && sent->bytes[DESTINATION_HOST] <= net->hosts;
}

/* Puts the device's next frame in flight. Returns false if it has none. */
static bool take_frame(network *net, int device) {
    frame *sent = malloc(sizeof *sent + MAX_FRAME);
    require(sent != NULL, "holding a packet");
    ssize_t size = read(device, sent->bytes, MAX_FRAME);
    require(size >= 0 || errno == EAGAIN, "reading a packet");
    *sent = (frame){.arrival = pl_now() + net->delay, .size = size > 0 ? (size_t)size : 0};
    if (!has_destination(net, sent)) {
        free(sent);
        return size > 0;
    }
    sent = realloc(sent, sizeof *sent + sent->size);
    require(sent != NULL, "holding a packet");
    *(net->oldest ? &net->newest->next : &net->oldest) = sent;
    net->newest = sent;
    return true;
}

static void deliver_due_frames(network *net) {
    while (net->oldest && net->oldest->arrival <= pl_now()) {
        frame *due = net->oldest;
        int device = net->devices[due->bytes[DESTINATION_HOST] - 1].fd;
        /* EIO means that the host's interface is down. The packet is then lost, as a real one is.
         */
        require(write(device, due->bytes, due->size) >= 0 || errno == EIO, "delivering a packet");
        net->oldest = due->next;
        free(due);
    }
}

/* Sleeps until a host has sent something, or a frame is due. */
static void wait_for_work(network *net) {
    struct timespec left = {0};
    double seconds = net->oldest ? net->oldest->arrival - pl_now() : 0;
    if (seconds > 0) {
        left.tv_sec = (time_t)seconds;
        left.tv_nsec = (long)(1e9 * (seconds - (double)left.tv_sec));
    }
    int ready = ppoll(net->devices, (nfds_t)net->hosts, net->oldest ? &left : NULL, NULL);
    require(ready >= 0 || errno == EINTR, "waiting for packets");
}

int main(int argc, char **argv) {
    char *end = NULL;
    double rtt_ms = argc > 2 ? strtod(argv[1], &end) : -1;
    if (!(rtt_ms >= 0 && rtt_ms <= MAX_RTT_MS) || end == argv[1] || *end || argc - 2 > MAX_HOSTS) {
        fprintf(stderr,
                "usage: delay-switch RTT_MS NAMESPACE_FILE...   (0 to %d ms, 1 to %d hosts)\n",
                MAX_RTT_MS, MAX_HOSTS);
        return 2;
    }
    require(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "following the parent process");
    /* Ranks poll while they wait, and would keep the switch from a core when a frame is due. If
     * this is not allowed, the delay is only less exact. */
    setpriority(PRIO_PROCESS, 0, PRIO_MIN);
    /* Keep freed memory, or each burst of packets would pay for its page faults again. */
    mallopt(M_TRIM_THRESHOLD, INT_MAX);

    static network net;
    net.hosts = argc - 2;
    net.delay = rtt_ms / 2e3;
    for (int host = 0; host < net.hosts; host++)
        net.devices[host] = (struct pollfd){.fd = add_device(argv[2 + host]), .events = POLLIN};
    puts("ready");
    fflush(stdout);
    for (;;) {
        wait_for_work(&net);
        for (int host = 0; host < net.hosts; host++)
            for (int reads = 0; net.devices[host].revents && reads < READS_PER_TURN; reads++)
                if (!take_frame(&net, net.devices[host].fd))
                    break;
        deliver_due_frames(&net);
    }
}
