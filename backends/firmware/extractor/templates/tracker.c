{% include "replies.c" %}

/* The table of connections. Each is in one queue, through which it times out or is evicted. */

static connection connections[MAX_ENTRIES];
static size_t queue_sizes[QUEUE_COUNT];
static uint32_t operation_count;
static uint64_t deadline_ns; /* nothing times out before this */

static void reset_table(void)
{
    for (size_t i = 0; i < MAX_ENTRIES; i++) connections[i].queue = FREE;
    for (size_t queue = 0; queue < QUEUE_COUNT; queue++) queue_sizes[queue] = queue == FREE ? MAX_ENTRIES : 0;
}

static uint64_t get_idle_time(const connection *conn) { return timeline.elapsed_ns - conn->time_ns; }

static void lower_deadline(const connection *conn)
{
    const uint64_t expiry_ns = conn->time_ns + get_timeout(conn->queue);
    if (expiry_ns < deadline_ns) deadline_ns = expiry_ns;
}

/* Makes the connection the newest of `queue`, which restarts its timeout. */
static void move_entry(connection *conn, unsigned queue)
{
    queue_sizes[conn->queue]--;
    queue_sizes[queue]++;
    conn->queue = (uint8_t)queue;
    conn->time_ns = timeline.elapsed_ns;
    conn->queue_serial = operation_count++;
    lower_deadline(conn);
}

/* Adds the packet's connection to `queue`, with the sender as side 0. An entry must be free. */
static connection *add_entry(const packet *pkt, unsigned queue)
{
    connection *conn = connections;
    while (conn->queue != FREE) conn++;
    conn->serial = operation_count;
    conn->tunnels[0] = pkt->tunnel;
    conn->tunnels[1] = NO_TUNNEL_ID;
    conn->sequence = pkt->sequence - (pkt->flags & SYN ? 1 : 0);
    conn->endpoints[0] = pkt->endpoints[0];
    conn->endpoints[1] = pkt->endpoints[1];
    conn->version = pkt->version;
    conn->protocol = pkt->protocol;
    move_entry(conn, queue);
    return conn;
}

static void remove_entry(connection *conn) { move_entry(conn, FREE); }

static NOINLINE connection *find_oldest_entry(unsigned queue)
{
    connection *oldest = NULL;
    for (connection *conn = connections; conn < connections + MAX_ENTRIES; conn++) {
        if (conn->queue != queue) continue;
        if (!oldest || operation_count - conn->queue_serial > operation_count - oldest->queue_serial) oldest = conn;
    }
    return oldest;
}

static int is_same_endpoint(const endpoint *a, const endpoint *b)
{
    if (a->port != b->port) return 0;
    for (size_t i = 0; i < sizeof a->address; i++) {
        if (a->address[i] != b->address[i]) return 0;
    }
    return 1;
}

static int is_sent_by(const packet *pkt, const connection *conn, unsigned side)
{
    return is_same_endpoint(&pkt->endpoints[0], &conn->endpoints[side]) && is_same_endpoint(&pkt->endpoints[1], &conn->endpoints[1 - side]);
}

static connection *find_entry(const packet *pkt, unsigned *side)
{
    connection *best = NULL;
    uint32_t best_cost = MAX_REPLY_COST;
    for (connection *conn = connections; conn < connections + MAX_ENTRIES; conn++) {
        if (conn->queue == FREE || (conn->endpoints[0].port ^ conn->endpoints[1].port) != (pkt->endpoints[0].port ^ pkt->endpoints[1].port)) continue;
        if (conn->version != pkt->version || conn->protocol != pkt->protocol) continue;
        *side = !is_sent_by(pkt, conn, 0);
        if (*side && !is_sent_by(pkt, conn, 1)) continue;
        if (conn->tunnels[*side] == pkt->tunnel) return conn;
        if (conn->tunnels[*side] != NO_TUNNEL_ID) continue;
        const uint32_t cost = compute_reply_cost(conn, pkt);
        if (cost < best_cost || (cost == best_cost && (!best || (int32_t)(best->serial - conn->serial) > 0))) {
            best = conn; /* the oldest wins a tie */
            best_cost = cost;
        }
    }
    if (best) best->tunnels[1] = pkt->tunnel;
    *side = best != NULL;
    return best;
}
