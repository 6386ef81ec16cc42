/* A flow's packets after the first, and the state that they are folded into. */

/* Returns the first of the cells that now hold `state`. */
static cell_id store_state(const flow_state *state)
{
    cell_id id = 0;
    for (size_t offset = 0; offset < sizeof *state; offset += PART_BYTES) {
        state_part *part = get_cell(allocate_cell());
        __builtin_memcpy(part->bytes, (const uint8_t *)state + offset, min_size(sizeof *state - offset, PART_BYTES));
        part->next = id;
        id = get_cell_id(part);
    }
    return id;
}

/* Reverses `store_state`, and frees its cells. */
static void load_state(flow_state *state, cell_id id)
{
    for (size_t index = PART_COUNT; index--;) {
        const state_part *part = get_cell(id);
        __builtin_memcpy((uint8_t *)state + index * PART_BYTES, part->bytes, min_size(sizeof *state - index * PART_BYTES, PART_BYTES));
        id = part->next;
        free_cell(get_cell_id(part));
    }
}

/* Computes the state of a flow that has blocks, and frees them. */
static void drain_blocks(const connection *conn, flow_state *state)
{
    static uint64_t samples[MAX_SAMPLES], scratch[2 * MAX_SAMPLES];
    const block *last = get_cell(conn->last_block);
    size_t sample_count = 0; /* that are yet to be summarized */
    cell_id id = last->next;
    if (last->folded) {
        load_state(state, last->folded);
    } else {
        state->counts = (flow_counts){.source_rank = 0};
        count_packet(&state->counts, samples[sample_count++] = conn->sample, conn->payload_bytes, conn->flags);
    }
    for (size_t remaining_count = last->packet_count; remaining_count;) {
        const block *packets = get_cell(id);
        const size_t count = min_size(remaining_count, BLOCK_PACKETS);
        prefetch_cell(id = packets->next);
        for (size_t i = 0; i < count; i++) {
            if (sample_count == MAX_SAMPLES) {
                summarize_samples(&state->summary, samples, sample_count, scratch);
                sample_count = 0;
            }
            if (sample_count) {
                count_packet(&state->counts, samples[sample_count++] = packets->samples[i], packets->payload_bytes[i], packets->flags[i]);
            } else {
                extend_flow(&state->summary, &state->counts, packets->samples[i], packets->payload_bytes[i], packets->flags[i]);
            }
        }
        remaining_count -= count;
        free_cell(get_cell_id(packets));
    }
    if (sample_count) summarize_samples(&state->summary, samples, sample_count, scratch);
}

/* Returns a new last block for a flow that has none with free space. */
static block *add_block(connection *conn)
{
    block *last = conn->last_block ? get_cell(conn->last_block) : NULL;
    cell_id folded = last ? last->folded : 0;
    if (last && last->packet_count >= FOLDED_PACKETS && (folded || last->packet_count >= MAX_SAMPLES)) {
        flow_state state;
        drain_blocks(conn, &state);
        folded = store_state(&state);
        last = NULL;
    }
    block *result = get_cell(conn->last_block = allocate_cell());
    result->folded = folded;
    result->packet_count = last ? last->packet_count : 0;
    result->next = last ? last->next : conn->last_block;
    if (last) last->next = conn->last_block;
    return result;
}

static inline void append_packet(connection *conn, const packet *pkt, uint64_t sample)
{
    block *last = get_cell(conn->last_block);
    if (!conn->last_block || last->packet_count % BLOCK_PACKETS == 0) last = add_block(conn);
    const size_t index = last->packet_count++ % BLOCK_PACKETS;
    last->samples[index] = sample;
    last->payload_bytes[index] = (uint32_t)pkt->payload_size;
    last->flags[index] = pkt->flags;
}

static void prefetch_state(const connection *conn)
{
    if (conn->last_block) prefetch_cell(conn->last_block);
}
