/* Sets the index of each frame's table, from a keyed hash of its innermost addresses. Ports, tags and
 * tunnels do not count, so both directions and all fragments of a conversation have one table. */
void tcc_assign_tables(const uint8_t *data, const frame_record *frames, size_t count, uint32_t table_count, uint64_t key, uint8_t *indices)
{
    for (size_t i = 0; i < count; i++) {
        const frame_record *frame = &frames[i];
        packet pkt;
        uint64_t hash = 0;
        dissect_frame(&pkt, (uint32_t)frame->link, data + frame->start, (size_t)(frame->end - frame->start), (size_t)frame->wire_bytes);
        for (size_t offset = 0; pkt.version && offset < sizeof pkt.endpoints[0].address; offset += 4) {
            hash += (uint64_t)load_u32(pkt.endpoints[0].address + offset) + load_u32(pkt.endpoints[1].address + offset);
            hash = (hash ^ hash >> 32) * (key | 1);
        }
        indices[i] = (uint8_t)((hash >> 32) * table_count >> 32);
    }
}
