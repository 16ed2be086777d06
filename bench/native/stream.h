/* What the load generator and the origin share: a blocking connection, with or without TLS. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 256 * 1024, LONGEST_HEAD = 8192, STALL_MICROSECONDS = 1000 * 1000 };

typedef struct {
    int fd;
    SSL *tls;
    /* Bytes read but not yet used are buffer[start..end). */
    size_t start, end;
    uint64_t received;
    char buffer[BLOCK];
} Stream;

/* Every body is this block, over and over. */
static char pattern[BLOCK];

static inline void fill_pattern(void) {
    unsigned seed = 1;
    for (size_t i = 0; i < BLOCK; i++) pattern[i] = rand_r(&seed) >> 8;
}

static inline _Noreturn void die(const char *what) {
    perror(what);
    exit(2);
}

static inline size_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline void no_delay(int fd) { setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)); }

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline int listen_on(const char *address, int port) {
    struct sockaddr_in at = {AF_INET, htons(port), {inet_addr(address)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    no_delay(fd);
    if (bind(fd, (struct sockaddr *)&at, sizeof at) || listen(fd, 4096)) die("listen");
    return fd;
}

static inline void stream_close(Stream *s) {
    SSL_free(s->tls);
    if (s->fd >= 0) close(s->fd);
    s->fd = -1;
    s->tls = NULL;
    s->start = s->end = 0;
}

static inline bool put(Stream *s, const char *data, size_t size) {
    while (size) {
        ssize_t sent = s->tls ? SSL_write(s->tls, data, size) : write(s->fd, data, size);
        if (sent <= 0) return false;
        data += sent;
        size -= sent;
    }
    return true;
}

static inline bool read_more(Stream *s) {
    if (s->start == s->end) s->start = s->end = 0;
    char *space = s->buffer + s->end;
    ssize_t got = s->tls ? SSL_read(s->tls, space, BLOCK - s->end) : read(s->fd, space, BLOCK - s->end);
    if (got > 0) s->end += got, s->received += got;
    return got > 0;
}

/* Up to `most` bytes, valid until the next read. 0 at the end or on an error. */
static inline size_t take(Stream *s, uint64_t most, const char **data) {
    if (s->start == s->end && !read_more(s)) return 0;
    size_t size = least(most, s->end - s->start);
    *data = s->buffer + s->start;
    s->start += size;
    return size;
}

static inline bool take_exactly(Stream *s, char *into, size_t size) {
    const char *data;
    for (size_t got; size; into += got, size -= got) {
        if (!(got = take(s, size, &data))) return false;
        memcpy(into, data, got);
    }
    return true;
}

/* The bytes up to and including `mark`, as a string. */
static inline bool take_through(Stream *s, const char *mark, char text[LONGEST_HEAD]) {
    char *end;
    while (!(end = memmem(s->buffer + s->start, s->end - s->start, mark, strlen(mark)))) {
        /* Make room, since a chunk's line end is left over after each event. */
        memmove(s->buffer, s->buffer + s->start, s->end -= s->start);
        s->start = 0;
        if (s->end >= LONGEST_HEAD || !read_more(s)) return false;
    }
    size_t size = end + strlen(mark) - (s->buffer + s->start);
    if (size >= LONGEST_HEAD) return false;
    text[size] = 0;
    return take_exactly(s, text, size);
}

static inline bool take_head(Stream *s, char head[LONGEST_HEAD]) { return take_through(s, "\r\n\r\n", head); }

static inline uint64_t content_length(const char *head) {
    const char *field = strcasestr(head, "\r\nContent-Length:");
    return field ? strtoull(field + strlen("\r\nContent-Length:"), NULL, 10) : 0;
}

/* A slow reader stops at the start of a body and half-way, while the sender goes on at full speed. */
static inline void stall_if_due(uint64_t done, uint64_t size, int *stalls) {
    if (*stalls < 2 && done >= *stalls * (size / 2)) {
        ++*stalls;
        usleep(STALL_MICROSECONDS);
    }
}

static inline bool matches_pattern(const char *data, size_t size, uint64_t offset) {
    size_t at = offset % BLOCK, first = least(size, BLOCK - at);
    return !memcmp(data, pattern + at, first) && !memcmp(data + first, pattern, size - first);
}
