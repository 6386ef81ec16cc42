/* Assigns packets to flows. A flow ends one window after it opened, so flows end in that order. */

/* Returns whether the packet belongs in a flow, and then sets `*status` to KEPT. */
static int select_packet(const packet *pkt, int *status)
{
{% if options.group == "connection" %}
    (void)pkt;
    if (*status == OTHER_PROTOCOL) *status = KEPT;
{% else %}
    if (pkt->version) *status = KEPT; /* addresses suffice */
{% endif %}
    return *status == KEPT;
}

/* Returns the frame's size without tunnel headers. */
static uint64_t measure_frame(const packet *pkt, uint32_t link_type, size_t wire_size)
{
    int64_t size = (int64_t)wire_size - (int64_t)pkt->origin;
{% if options.trained_link %}
    if (link_type != {{ options.trained_link[0] }}) size = (int64_t)wire_size - (int64_t)pkt->ip + {{ options.trained_link[1] }}; /* with the link header of training */
{% else %}
    (void)link_type;
{% endif %}
    return size > 0 ? (uint64_t)size : 0;
}

/* Adds the packet to the flow of its endpoints, which it opens if `may_open`. Returns its status. */
static inline int add_to_flow(packet *pkt, int may_open, uint64_t timestamp_ns, uint32_t link_type, size_t wire_size)
{
    unsigned side;
{% if is_linux and options.group != "connection" %}
    hash_packet(pkt);
{% endif %}
    connection *conn = find_entry(pkt, &side);
{% if is_linux %}
    if (side == TENANT_OVERFLOW) return TOO_MANY_TENANTS;
{% endif %}
    const int is_new = !conn;
    if (is_new) {
        if (!may_open) return KEPT;
        if (queue_sizes[OPEN] == {{ "table.max_open" if is_linux else "MAX_ENTRIES" }}) evict_entry();
        conn = add_entry(pkt, OPEN);
        conn->timestamp_ns = timestamp_ns;
    }
    const uint64_t sample = pack_sample(pkt->arrival_ns - conn->time_ns + 2 * WINDOW_NS, measure_frame(pkt, link_type, wire_size), side);
    if (is_new) {
        start_flow(conn, pkt, sample{{ ", link_type" if is_linux }});
    } else {
        append_packet(conn, pkt, sample);
    }
    return KEPT;
}

/* Returns the status of a selected packet, and may overwrite its endpoints. */
static int track_packet(packet *pkt, uint64_t timestamp_ns, uint32_t link_type, size_t wire_size)
{
    if (is_duplicate(pkt, timestamp_ns)) return DUPLICATE;
{% if options.group != "connection" %}
    pkt->protocol = 0;
    pkt->endpoints[0].port = pkt->endpoints[1].port = 0;
{% endif %}
{% if options.group == "source" %}
    if (pkt->tunnel & DIRECTIONAL_BIT) pkt->tunnel = 0; /* a server answers each subscriber in another tunnel */

    /* A packet is forward in its source's flow, and backward in its destination's, if that is open.
     * The other end of such a flow is all zeros. Port 1 distinguishes the address 0.0.0.0 from it. */
    const endpoint none = { {0}, 0 };
    endpoint destination = pkt->endpoints[1];
    const int is_reflexive = !__builtin_memcmp(pkt->endpoints[0].address, destination.address, sizeof destination.address);
    pkt->endpoints[0].port = destination.port = 1;
    pkt->endpoints[1] = none;
    const int status = add_to_flow(pkt, 1, timestamp_ns, link_type, wire_size);
    if (is_reflexive) return status;
    pkt->endpoints[0] = none;
    pkt->endpoints[1] = destination;
    return add_to_flow(pkt, 0, timestamp_ns, link_type, wire_size) == KEPT ? status : TOO_MANY_TENANTS;
{% else %}
    return add_to_flow(pkt, 1, timestamp_ns, link_type, wire_size);
{% endif %}
}
