/* Community ID, version 1. Each message is one SHA-1 block, so a vector hashes one in each lane. */

#include "event.h"

enum { LANES = 8, COMMUNITY_ID_BYTES = {{ lines.COMMUNITY_ID_BYTES }} };
enum { ICMP = {{ extraction.ICMP }}, TCP = {{ headers.TCP }}, UDP = {{ headers.UDP }}, ICMPV6 = {{ extraction.ICMPV6 }}, SCTP = {{ extraction.SCTP }} };
enum { NO_OPENER = {{ extraction.NO_OPENER }}, DESTINATION_OPENER = {{ extraction.DESTINATION_OPENER }} };

typedef uint32_t lanes __attribute__((vector_size(4 * LANES)));
typedef union {
    lanes vectors[16];
    uint32_t words[16][LANES];
} blocks;

/* Returns the type that pairs with `type` as its request or reply, or -1 if there is none. */
static int find_counterpart(unsigned protocol, unsigned type)
{
{% for protocol, pairs in icmp_type_pairs.items() %}
    if (protocol == {{ "ICMP" if protocol == extraction.ICMP else "ICMPV6" }}) {
        switch (type) {
{% for request, reply in pairs %}
        case {{ request }}: return {{ reply }};
        case {{ reply }}: return {{ request }};
{% endfor %}
        }
    }
{% endfor %}
    return -1;
}

static inline uint32_t read_be32(const uint8_t *bytes)
{
    uint32_t word;
    __builtin_memcpy(&word, bytes, sizeof word);
    return __builtin_bswap32(word);
}

/* Returns whether `side` has the greater address or, if those are equal, the greater port. */
static inline size_t is_greater(const uint8_t *event, size_t side, size_t word_count, uint32_t ports)
{
    for (size_t index = 0; index < word_count; index++) {
        const uint32_t word = read_be32(get_address(event, side) + 4 * index);
        const uint32_t other_word = read_be32(get_address(event, !side) + 4 * index);
        if (word != other_word) return word > other_word;
    }
    return ports >> 16 > (ports & 0xFFFF);
}

/* Writes the event's padded message to `lane` of `block`, which is zero. Returns whether it has an ID. */
static inline int write_message(blocks *block, size_t lane, const uint8_t *event, size_t word_count, uint32_t seed)
{
    const uint8_t *header = event + OPENING_HEADER_OFFSET;
    const unsigned protocol = event[PROTOCOL_OFFSET];
    uint32_t ports = (uint32_t)get_port(event, 0) << 16 | get_port(event, 1); /* the sender's first */
    size_t sender = 0;
    int has_ports = 1, is_one_way = 0;
    if (protocol == ICMP || protocol == ICMPV6 || protocol == SCTP) {
        if (event[OPENER_OFFSET] == NO_OPENER) return 0;
        sender = event[OPENER_OFFSET] == DESTINATION_OPENER;
        const int counterpart = find_counterpart(protocol, header[0]);
        is_one_way = protocol != SCTP && counterpart < 0;
        ports = protocol == SCTP ? read_be32(header) : (uint32_t)header[0] << 16 | (uint32_t)(is_one_way ? header[1] : counterpart);
    } else if ((protocol != TCP) & (protocol != UDP)) {
        if (protocol == 0) return 0;
        has_ports = 0;
    }
    const size_t is_swapped = !is_one_way && is_greater(event, sender, word_count, ports);

    size_t count = 0;
    uint32_t previous_word = seed; /* the 2-byte seed misaligns the addresses */
    for (size_t position = 0; position < 2; position++) {
        const uint8_t *address = get_address(event, sender ^ is_swapped ^ position);
        for (size_t index = 0; index < word_count; index++) {
            const uint32_t word = read_be32(address + 4 * index);
            block->words[count++][lane] = previous_word << 16 | word >> 16;
            previous_word = word;
        }
    }
    block->words[count++][lane] = previous_word << 16 | protocol << 8;
    if (has_ports) block->words[count++][lane] = __builtin_rotateleft32(ports, 16 * (uint32_t)is_swapped);
    block->words[count][lane] = 0x80000000;
    block->words[15][lane] = 32 * (uint32_t)count;
    return 1;
}

#define ROTATE(x, bits) ((x) << (bits) | (x) >> (32 - (bits)))

/* Replaces the first five words of each lane's block with its SHA-1 digest. */
__attribute__((always_inline)) static inline void hash_blocks(blocks *block)
{
    static const uint32_t initial[5] = {0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0};
    const lanes zero = {0};
    lanes *w = block->vectors;
    lanes a = zero + initial[0], b = zero + initial[1], c = zero + initial[2], d = zero + initial[3], e = zero + initial[4];
#pragma clang loop unroll(full)
    for (size_t round = 0; round < 80; round++) {
        if (round >= 16) {
            const lanes mixed = w[(round - 3) % 16] ^ w[(round - 8) % 16] ^ w[(round - 14) % 16] ^ w[round % 16];
            w[round % 16] = ROTATE(mixed, 1);
        }
        const lanes f = round < 20   ? (d ^ (b & (c ^ d))) + 0x5A827999u
                        : round < 40 ? (b ^ c ^ d) + 0x6ED9EBA1u
                        : round < 60 ? ((b & c) | (d & (b | c))) + 0x8F1BBCDCu
                                     : (b ^ c ^ d) + 0xCA62C1D6u;
        const lanes sum = e + w[round % 16] + f + ROTATE(a, 5);
        e = d, d = c, c = ROTATE(b, 30), b = a, a = sum;
    }
    w[0] = a + initial[0], w[1] = b + initial[1], w[2] = c + initial[2], w[3] = d + initial[3], w[4] = e + initial[4];
}

/* Replaces each lane's digest with the seven words of its base64 text, less the final `=`. */
__attribute__((always_inline)) static inline void encode_digests(blocks *block)
{
    typedef int8_t characters __attribute__((vector_size(sizeof(lanes))));
    lanes *w = block->vectors;
    const lanes groups[7] = {
        w[0] >> 8, w[0] << 16 | w[1] >> 16, w[1] << 8 | w[2] >> 24, w[2], w[3] >> 8, w[3] << 16 | w[4] >> 16, w[4] << 8,
    };
#pragma clang loop unroll(full)
    for (size_t index = 0; index < 7; index++) {
        const lanes x = groups[index];
        const characters sextets = (characters)((x >> 18 & 0x3F) | (x >> 4 & 0x3F00) | (x << 10 & 0x3F0000) | (x << 24 & 0x3F000000));
        const characters offsets = 'A' + ((sextets > 25) & ('a' - 26 - 'A')) + ((sextets > 51) & ('0' - 52 - ('a' - 26))) +
                                   ((sextets > 61) & ('+' - 62 - ('0' - 52))) + ((sextets > 62) & ('/' - 63 - ('+' - 62)));
        w[index] = (lanes)(sextets + offsets);
    }
}

__attribute__((always_inline)) static inline void format_ids(const uint8_t *events, size_t count, uint16_t seed, char *cells)
{
    for (size_t first_row = 0; first_row < count; first_row += LANES) {
        const size_t lane_count = count - first_row < LANES ? count - first_row : LANES;
        int has_id[LANES];
        blocks block = {0};
        for (size_t lane = 0; lane < lane_count; lane++) {
            const uint8_t *event = events + (first_row + lane) * EVENT_BYTES;
            has_id[lane] = event[VERSION_OFFSET] == 4 ? write_message(&block, lane, event, 1, seed) : write_message(&block, lane, event, 4, seed);
        }
        hash_blocks(&block);
        encode_digests(&block);
        for (size_t lane = 0; lane < lane_count; lane++, cells += COMMUNITY_ID_BYTES) {
            __builtin_memcpy(cells, has_id[lane] ? "\"1:" : "null", 4);
            if (!has_id[lane]) continue;
            for (size_t index = 0; index < 7; index++) __builtin_memcpy(cells + 3 + 4 * index, &block.words[index][lane], 4);
            __builtin_memcpy(cells + 30, "=\"", 2);
        }
    }
}

#if defined(__x86_64__)
enum { AVX2_ISA = {{ ISAS.x86_64.index("avx2") }} };

int tcc_cpu_select_isa(int max_isa, unsigned long hwcap);

__attribute__((target("avx2"))) static void format_ids_with_avx2(const uint8_t *events, size_t count, uint16_t seed, char *cells)
{
    format_ids(events, count, seed, cells);
}
#endif

/* Writes each event's quoted ID, or `null`, to a cell of COMMUNITY_ID_BYTES. */
void tcc_format_community_ids(const uint8_t *events, size_t count, uint16_t seed, char *cells)
{
#if defined(__x86_64__)
    static int isa = -1;
    if (isa < 0) isa = tcc_cpu_select_isa(AVX2_ISA, 0);
    if (isa == AVX2_ISA) {
        format_ids_with_avx2(events, count, seed, cells);
        return;
    }
#endif
    format_ids(events, count, seed, cells);
}
