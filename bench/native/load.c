/* The load generator. Usage: load JOB NAME=VALUE...   Its last line of output is the result, as JSON.
 *
 * Jobs
 *   tunnels   open a tunnel, send the ClientHello, read its echo, close; again until `seconds` are over
 *   refusals  send a CONNECT, read a 403, close; again
 *   requests  GET `size` bytes on a kept connection; again, but at most once in `interval` seconds
 *   visits    connect, GET `size` bytes, close; again
 *   events    read the origin's events, and time each from the moment that it was sent
 *   forward   print "ready", accept one connection on port `listen`, and join it to a tunnel
 *   stream    read one endless download until `seconds` are over
 *   download  GET `size` bytes once, slowly, comparing each. Prints "ready" when the body begins
 *   upload    POST `size` bytes to `path` once
 *   idle      open `size` tunnels, print "ready" and hold them until standard input ends; then try each
 *   ping      print "ready" and echo a byte through one tunnel each millisecond until standard input ends
 *
 * Settings
 *   address, via  where to connect: the proxy, or the origin itself if `direct` is 1
 *   host, port    the destination. The port chooses the protocol, as in origin.c
 *   hello, ca     files: a ClientHello for `host`, and the root that TLS must lead to
 *   login         the value of a CONNECT's Proxy-Authorization, or nothing
 *   clients       how many do the job at once
 *   lead_in       seconds of the job before the clock starts. Only failures are counted in them
 */
#include "stream.h"

#include <poll.h>

enum { HTTP = 80, TLS = 443, MOST_TIMINGS = 1 << 20, PATIENCE_SECONDS = 10 };

static char **settings;
static struct sockaddr_in first_hop;
static const char *host, *login;
static int port;
static bool direct;
static uint64_t size;
static double counted_from, deadline, interval;
static int listener;
static char hello[16384 + 5];
static size_t hello_size;
static SSL_CTX *context;

static atomic_ullong done, failed, bytes, timed;
static float timings[MOST_TIMINGS];

static const char *setting(const char *name) {
    size_t length = strlen(name);
    for (char **each = settings; *each; each++)
        if (!strncmp(*each, name, length) && (*each)[length] == '=') return *each + length + 1;
    fprintf(stderr, "load: %s= is missing\n", name);
    exit(2);
}

static void count(bool worked, double began) {
    if (!worked) {
        failed++;
        return;
    }
    if (now() < counted_from) return;
    done++;
    timings[timed++ % MOST_TIMINGS] = (now() - began) * 1e6;
}

static void say_ready(void) {
    printf("ready %llu\n", (unsigned long long)done);
    fflush(stdout);
}

static bool input_ended(int milliseconds) { return poll(&(struct pollfd){0, POLLIN, 0}, 1, milliseconds) > 0; }

static bool dial(Stream *s) {
    struct timeval patience = {PATIENCE_SECONDS, 0};
    s->fd = socket(AF_INET, SOCK_STREAM, 0);
    no_delay(s->fd);
    setsockopt(s->fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(s->fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    return !connect(s->fd, (struct sockaddr *)&first_hop, sizeof first_hop);
}

static int status_of(const char *head) { return strncmp(head, "HTTP/1.", 7) ? 0 : atoi(head + 8); }

static int ask_to_connect(Stream *s) {
    char head[LONGEST_HEAD];
    int length = sprintf(head, "CONNECT %s:%d HTTP/1.1\r\nHost: %s:%d\r\n%s%.2000s%s\r\n", host, port, host, port,
                         *login ? "Proxy-Authorization: " : "", login, *login ? "\r\n" : "");
    return put(s, head, length) && take_head(s, head) ? status_of(head) : 0;
}

static bool echoes(Stream *s, const char *data, size_t length) {
    char echo[sizeof hello];
    return put(s, data, length) && take_exactly(s, echo, length) && !memcmp(echo, data, length);
}

static bool reach_origin(Stream *s) {
    if (!dial(s)) return false;
    if (port == HTTP) return true;
    if (!direct && ask_to_connect(s) != 200) return false;
    if (port != TLS) return echoes(s, hello, hello_size);
    return (s->tls = SSL_new(context)) && SSL_set_fd(s->tls, s->fd) && SSL_set_tlsext_host_name(s->tls, host) &&
           SSL_set1_host(s->tls, host) && SSL_connect(s->tls) == 1;
}

static bool send_head(Stream *s, const char *path, uint64_t body) {
    char head[LONGEST_HEAD];
    bool absolute = port == HTTP && !direct;
    int length = sprintf(head, "%s %s%s%s HTTP/1.1\r\nHost: %s\r\n", body ? "POST" : "GET",
                         absolute ? "http://" : "", absolute ? host : "", path, host);
    if (body) length += sprintf(head + length, "Content-Length: %llu\r\n", (unsigned long long)body);
    return put(s, head, length + sprintf(head + length, "\r\n"));
}

static bool is_answered(Stream *s, uint64_t length) {
    char head[LONGEST_HEAD];
    return take_head(s, head) && status_of(head) == 200 && content_length(head) == length;
}

static bool begin_download(Stream *s, uint64_t length) {
    char path[32];
    sprintf(path, "/bytes/%llu", (unsigned long long)length);
    return (s->fd >= 0 || reach_origin(s)) && send_head(s, path, 0) && is_answered(s, length);
}

static bool read_body(Stream *s, bool slowly) {
    int stalls = 0;
    const char *data;
    for (uint64_t offset = 0, got; offset < size; offset += got) {
        if (slowly) stall_if_due(offset, size, &stalls);
        if (!(got = take(s, size - offset, &data)) || !matches_pattern(data, got, offset)) return false;
        bytes += got;
    }
    return true;
}

static void tunnels(Stream *s) {
    for (double began; (began = now()) < deadline; stream_close(s)) count(reach_origin(s), began);
}

static void refusals(Stream *s) {
    for (double began; (began = now()) < deadline; stream_close(s))
        count(dial(s) && ask_to_connect(s) == 403, began);
}

/* A server may close a kept connection between requests, and tinyproxy does after each. Clients then ask again. */
static bool fetch(Stream *s) {
    bool kept = s->fd >= 0;
    uint64_t before = s->received;
    if (begin_download(s, size)) return read_body(s, false);
    if (!kept || s->received != before || errno == EAGAIN) return false;
    stream_close(s);
    return fetch(s);
}

static void requests(Stream *s) {
    for (double began; (began = now()) < deadline;) {
        errno = 0;
        bool worked = fetch(s);
        count(worked, began);
        if (!worked) stream_close(s);
        double rest = began + interval - now();
        if (rest > 0) usleep(rest * 1e6);
    }
}

static void visits(Stream *s) {
    for (double began; (began = now()) < deadline; stream_close(s)) count(fetch(s), began);
}

/* A proxy may cut the chunks anew, so this looks only for the marks around each event's time. */
static void events(Stream *s) {
    char head[LONGEST_HEAD];
    bool open = send_head(s, "/events", 0) && take_head(s, head) && status_of(head) == 200;
    while (open && now() < deadline) {
        char event[LONGEST_HEAD], *sent;
        open = take_through(s, "\n\n", event) && (sent = strstr(event, "data: "));
        if (open) count(true, atof(sent + strlen("data: ")));
    }
    failed += !open;
}

static void forward(Stream *s) {
    bool open = dial(s) && (direct || ask_to_connect(s) == 200);
    failed += !open;
    Stream *near = calloc(1, sizeof *near), *sides[] = {s, near};
    if ((near->fd = accept(listener, NULL, NULL)) < 0) die("accept");
    struct pollfd ends[] = {{s->fd, POLLIN, 0}, {near->fd, POLLIN, 0}};
    while (open && poll(ends, 2, PATIENCE_SECONDS * 1000) > 0)
        for (int i = 0; open && i < 2; i++) {
            if (!ends[i].revents) continue;
            const char *data;
            size_t got = take(sides[i], BLOCK, &data);
            open = got && put(sides[!i], data, got);
        }
    stream_close(near);
}

static void stream(Stream *s) {
    double began = now();
    const char *data;
    size_t got = begin_download(s, 1ULL << 40);
    while (got && now() < counted_from) got = take(s, BLOCK, &data);
    while (got && now() < deadline) bytes += got = take(s, BLOCK, &data);
    count(got, began);
}

static void download(Stream *s) {
    double began = now();
    bool begun = begin_download(s, size);
    say_ready();
    count(begun && read_body(s, true), began);
}

static void upload(Stream *s) {
    double began = now();
    bool open = reach_origin(s) && send_head(s, setting("path"), size);
    for (uint64_t offset = 0; open && offset < size; offset += BLOCK)
        open = put(s, pattern, least(BLOCK, size - offset));
    count(open && is_answered(s, 0), began);
}

static void idle(Stream *s) {
    int *held = calloc(size, sizeof *held);
    for (double began; done + failed < size && (began = now()) < deadline;) {
        bool open = reach_origin(s);
        if (open) held[done] = s->fd, s->fd = -1;
        count(open, began);
        stream_close(s);
    }
    say_ready();
    input_ended(-1);
    /* A proxy that had dropped them would look thrifty. */
    for (uint64_t i = 0; i < done; i++) {
        s->fd = held[i];
        failed += !echoes(s, "?", 1);
    }
}

static void ping(Stream *s) {
    bool open = reach_origin(s);
    failed += !open;
    say_ready();
    for (double began; open && !input_ended(1) && (began = now()) < deadline;)
        count(open = echoes(s, "?", 1), began);
}

static const struct {
    const char *name;
    void (*run)(Stream *);
    /* The handshakes come before the clock starts, or a short turn would mostly measure them. */
    bool connects_first;
    /* Its lead-in is finished before the clock starts, or work begun there would flatter a slow proxy. */
    bool repeats;
} JOBS[] = {
    {"tunnels", tunnels, .repeats = true},
    {"refusals", refusals, .repeats = true},
    {"visits", visits, .repeats = true},
    {"requests", requests, .connects_first = true, .repeats = true},
    {"stream", stream, .connects_first = true},
    {"events", events, .connects_first = true},
    {"forward", forward},
    {"download", download},
    {"upload", upload},
    {"idle", idle},
    {"ping", ping},
};

static pthread_barrier_t all_connected, clock_started;

static void *client(void *job) {
    Stream *s = calloc(1, sizeof *s);
    s->fd = -1;
    if (JOBS[(intptr_t)job].connects_first && !begin_download(s, 0)) {
        failed++;
        stream_close(s);
    }
    if (JOBS[(intptr_t)job].repeats) JOBS[(intptr_t)job].run(s);
    pthread_barrier_wait(&all_connected);
    pthread_barrier_wait(&clock_started);
    JOBS[(intptr_t)job].run(s);
    stream_close(s);
    return NULL;
}

static void prepare(void) {
    first_hop = (struct sockaddr_in){AF_INET, htons(atoi(setting("via"))), {inet_addr(setting("address"))}, {0}};
    direct = atoi(setting("direct"));
    host = setting("host");
    login = setting("login");
    port = atoi(setting("port"));
    size = strtoull(setting("size"), NULL, 10);
    interval = atof(setting("interval"));
    FILE *file = fopen(setting("hello"), "rb");
    if (!file) die(setting("hello"));
    hello_size = fread(hello, 1, sizeof hello, file);
    fill_pattern();
    signal(SIGPIPE, SIG_IGN);
    if (port != TLS) return;
    context = SSL_CTX_new(TLS_client_method());
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_read_ahead(context, 1);
    if (SSL_CTX_load_verify_locations(context, setting("ca"), NULL) != 1) die(setting("ca"));
}

static int ascending(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

int main(int argc, char **argv) {
    intptr_t job = 0, jobs = sizeof JOBS / sizeof *JOBS;
    while (job < jobs && (argc < 2 || strcmp(argv[1], JOBS[job].name))) job++;
    if (job == jobs) return fputs("usage: load JOB NAME=VALUE...\n", stderr), 2;
    settings = argv + 2;
    prepare();
    if (JOBS[job].run == forward) {
        listener = listen_on("127.0.0.1", atoi(setting("listen")));
        setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){PATIENCE_SECONDS, 0}, sizeof(struct timeval));
        say_ready();
    }

    double lead_in = atof(setting("lead_in"));
    deadline = now() + lead_in;
    int clients = atoi(setting("clients"));
    pthread_t *threads = calloc(clients, sizeof *threads);
    pthread_barrier_init(&all_connected, NULL, clients + 1);
    pthread_barrier_init(&clock_started, NULL, clients + 1);
    for (int i = 0; i < clients; i++)
        if ((errno = pthread_create(&threads[i], NULL, client, (void *)job))) die("pthread_create");
    pthread_barrier_wait(&all_connected);
    done = bytes = timed = 0;
    counted_from = now() + (JOBS[job].repeats ? 0 : lead_in);
    deadline = counted_from + atof(setting("seconds"));
    pthread_barrier_wait(&clock_started);
    for (int i = 0; i < clients; i++) pthread_join(threads[i], NULL);
    double seconds = now() - counted_from;

    size_t kept = least(timed, MOST_TIMINGS);
    qsort(timings, kept, sizeof *timings, ascending);
    printf("{\"done\": %llu, \"failed\": %llu, \"bytes\": %llu, \"seconds\": %f, "
           "\"median_us\": %.1f, \"slowest_percent_us\": %.1f, \"longest_us\": %.1f}\n",
           (unsigned long long)done, (unsigned long long)failed, (unsigned long long)bytes, seconds,
           timings[kept / 2], timings[kept * 99 / 100], timings[kept ? kept - 1 : 0]);
    return 0;
}
