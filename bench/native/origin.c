/* The origin of the benchmarks. Usage: origin ADDRESS KEY_AND_CERTIFICATE.pem
 *
 *   80    HTTP
 *   443   HTTP in TLS
 *   8443  echoes one TLS record, then HTTP in the clear: to a proxy it is TLS, but nobody pays for a cipher
 *   9443  echoes everything, without a thread for each connection
 *
 * GET /bytes/N sends N bytes. POST /upload reads a body, and POST /slow does so with stalls.
 * GET /events sends an event each millisecond, which holds the time at which it was sent.
 * GET /received answers, in its X-Received header, how many body bytes have come in all.
 * It ends when its standard input does.
 */
#include "stream.h"

#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

enum { HTTP = 80, TLS = 443, OPAQUE = 8443, ECHO = 9443 };

static SSL_CTX *context;
static int pattern_file;
static atomic_ullong received;

static void detach(void *(*work)(void *), int fd) {
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, work, (void *)(intptr_t)fd))) die("pthread_create");
    pthread_detach(thread);
}

static bool read_body(Stream *s, uint64_t size, bool slowly) {
    int stalls = 0;
    const char *data;
    for (uint64_t done = 0, got; done < size; done += got) {
        if (slowly) stall_if_due(done, size, &stalls);
        if (!(got = take(s, size - done, &data))) return false;
        received += got;
        if (!matches_pattern(data, got, done)) return false;
    }
    return true;
}

static bool answer(Stream *s, uint64_t size) {
    char first[LONGEST_HEAD];
    size_t head = sprintf(first, "HTTP/1.1 200 OK\r\nContent-Length: %llu\r\nX-Received: %llu\r\n\r\n",
                          (unsigned long long)size, (unsigned long long)received);
    uint64_t done = least(size, sizeof first - head);
    memcpy(first + head, pattern, done);
    if (!put(s, first, head + done)) return false;
    while (done < size) {
        off_t at = done % BLOCK;
        ssize_t piece = least(size - done, BLOCK - at);
        if (s->tls ? !put(s, pattern + at, piece) : (piece = sendfile(s->fd, pattern_file, &at, piece)) <= 0)
            return false;
        done += piece;
    }
    return true;
}

static void send_events(Stream *s) {
    const char *head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (bool open = put(s, head, strlen(head)); open;) {
        usleep(1000);
        char event[128], chunk[160];
        int size = sprintf(event, "data: %-100.7f\n\n", now());
        open = put(s, chunk, sprintf(chunk, "%x\r\n%s\r\n", size, event));
    }
}

static bool echo_one_record(Stream *s) {
    unsigned char record[5 + 65535];
    if (!take_exactly(s, (char *)record, 5)) return false;
    size_t size = record[3] << 8 | record[4];
    return take_exactly(s, (char *)record + 5, size) && put(s, (char *)record, 5 + size);
}

static bool greet(Stream *s) {
    struct sockaddr_in at;
    getsockname(s->fd, (struct sockaddr *)&at, &(socklen_t){sizeof at});
    if (ntohs(at.sin_port) == OPAQUE) return echo_one_record(s);
    if (ntohs(at.sin_port) == HTTP) return true;
    return (s->tls = SSL_new(context)) && SSL_set_fd(s->tls, s->fd) && SSL_accept(s->tls) == 1;
}

static void *serve_http(void *fd) {
    Stream s;
    s.fd = (intptr_t)fd, s.tls = NULL, s.start = s.end = s.received = 0;
    char head[LONGEST_HEAD];
    for (bool open = greet(&s); open && take_head(&s, head);) {
        if (strstr(head, "/events ")) {
            send_events(&s);
            break;
        }
        const char *bytes = strstr(head, "/bytes/");
        open = read_body(&s, content_length(head), strstr(head, "/slow ")) &&
               answer(&s, bytes ? strtoull(bytes + strlen("/bytes/"), NULL, 10) : 0) &&
               !strcasestr(head, "\r\nConnection: close");
    }
    stream_close(&s);
    return NULL;
}

static void *accept_http(void *listener) {
    for (;;) {
        int fd = accept((intptr_t)listener, NULL, NULL);
        if (fd >= 0) detach(serve_http, fd);
    }
    return NULL;
}

static void *serve_echo(void *argument) {
    int listener = (intptr_t)argument, poll = epoll_create1(0);
    epoll_ctl(poll, EPOLL_CTL_ADD, listener, &(struct epoll_event){EPOLLIN, {.fd = listener}});
    for (;;) {
        struct epoll_event events[256];
        for (int count = epoll_wait(poll, events, 256, -1), i = 0; i < count; i++) {
            int fd = events[i].data.fd;
            if (fd == listener) {
                fd = accept(listener, NULL, NULL);
                epoll_ctl(poll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
                continue;
            }
            char data[16384];
            ssize_t size = read(fd, data, sizeof data);
            if (size <= 0 || write(fd, data, size) != size) close(fd);
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: origin ADDRESS KEY_AND_CERTIFICATE.pem\n", stderr), 2;
    signal(SIGPIPE, SIG_IGN);
    fill_pattern();
    pattern_file = memfd_create("pattern", 0);
    if (write(pattern_file, pattern, BLOCK) != BLOCK) die("memfd");
    context = SSL_CTX_new(TLS_server_method());
    /* With no session to resume, each handshake is a full one. */
    SSL_CTX_set_num_tickets(context, 0);
    if (SSL_CTX_use_certificate_chain_file(context, argv[2]) != 1 ||
        SSL_CTX_use_PrivateKey_file(context, argv[2], SSL_FILETYPE_PEM) != 1)
        die(argv[2]);
    detach(accept_http, listen_on(argv[1], HTTP));
    detach(accept_http, listen_on(argv[1], TLS));
    detach(accept_http, listen_on(argv[1], OPAQUE));
    detach(serve_echo, listen_on(argv[1], ECHO));
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {}
    _exit(0);
}
