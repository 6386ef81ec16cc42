/* Which bytes of each TCP stream were seen. It only counts retransmissions, and affects no sample. */

enum { MAX_GAPS = {{ tcp.MAX_GAPS }} }; /* per stream; the bytes of an older gap count as seen */

/* A stream has been seen from `low` to `high`, except for a list of gaps, the newest first. */
typedef struct {
    uint32_t low, high, gap_count;
    cell_id first_gap;
} coverage;

typedef struct {
    uint32_t start, end;
    cell_id next;
} coverage_gap;

/* Returns the coverage of both streams, which share a cell from the first payload on. */
static coverage *get_coverages(connection *conn)
{
    if (!conn->coverage) __builtin_memset(get_cell(conn->coverage = allocate_cell()), 0, 2 * sizeof(coverage));
    return get_cell(conn->coverage);
}

static coverage_gap *get_gap(cell_id id) { return get_cell(id); }

static void free_first_gap(cell_id *link)
{
    const cell_id id = *link;
    *link = get_gap(id)->next;
    free_cell(id);
}

static void free_coverage(connection *conn)
{
    if (!conn->coverage) return;
    for (size_t side = 0; side < 2; side++) {
        cell_id *link = &get_coverages(conn)[side].first_gap;
        while (*link) free_first_gap(link);
    }
    free_cell(conn->coverage);
    conn->coverage = 0;
}

static void add_gap(coverage *seen, uint32_t start, uint32_t end)
{
    const cell_id id = allocate_cell();
    *get_gap(id) = (coverage_gap){start, end, seen->first_gap};
    seen->first_gap = id;
    if (++seen->gap_count < 2 * MAX_GAPS) return;
    cell_id *link = &seen->first_gap; /* dropping many at once keeps the cost per gap constant */
    for (size_t i = 0; i < MAX_GAPS; i++) link = &get_gap(*link)->next;
    while (*link) free_first_gap(link);
    seen->gap_count = MAX_GAPS;
}

/* Returns whether the range overlaps a gap. */
static int fill_gaps(coverage *seen, uint32_t start, uint32_t size)
{
    int is_new = 0;
    for (cell_id *link = &seen->first_gap; *link;) {
        coverage_gap *gap = get_gap(*link);
        const uint32_t end = gap->end;
        const int64_t gap_start = measure_distance(start, gap->start), gap_end = measure_distance(start, end);
        if (gap_start < size && gap_end > 0) {
            is_new = 1;
            if (gap_start >= 0 && gap_end <= size) {
                free_first_gap(link);
                seen->gap_count--;
                continue;
            }
            if (gap_start >= 0) {
                gap->start = start + size;
            } else {
                gap->end = start;
            }
            if (gap_start < 0 && gap_end > size) { /* the range lies inside this gap, so it touches no other */
                add_gap(seen, start + size, end);
                break;
            }
        }
        link = &gap->next;
    }
    return is_new;
}

/* Marks `size` bytes from sequence number `start` as seen, and returns whether any of them is new. */
static int update_coverage(coverage *seen, uint32_t start, uint32_t size)
{
    if (seen->low == seen->high) seen->low = seen->high = start;
    const int64_t distance = measure_distance(seen->high, start);
    if (distance >= 0) {
        if (distance) add_gap(seen, seen->high, start);
        seen->high = start + size;
        return 1;
    }
    /* The stream may be longer than 2^31 bytes, so `low` can lie behind and appear ahead. */
    const int64_t prefix_bytes = measure_distance(seen->low, seen->high) > 0 ? measure_distance(start, seen->low) : 0;
    const int fills_gap = fill_gaps(seen, start, size);
    if (prefix_bytes > size) add_gap(seen, start + size, seen->low);
    if (prefix_bytes > 0) seen->low = start;
    if (distance + size > 0) seen->high = start + size;
    return fills_gap || prefix_bytes > 0 || distance + size > 0;
}
