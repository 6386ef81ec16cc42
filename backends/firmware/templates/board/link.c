#include "link.h"

#include "board.h"

enum { END = 0xC0, ESCAPE = 0xDB, ESCAPED_END = 0xDC, ESCAPED_ESCAPE = 0xDD };
enum { HEADER_BYTES = 2, CRC_BYTES = 2, FRAME_BYTES = HEADER_BYTES + LINK_REQUEST_BYTES + CRC_BYTES };

/* The frame starts two bytes in, which aligns its body. */
static uint8_t buffer[2 + FRAME_BYTES] __attribute__((aligned(4)));
static uint8_t *const frame = buffer + 2;

static uint8_t sequence; /* of the last request */
static uint16_t reply_count; /* sent for the last request */

/* CRC-16/CCITT-FALSE. A frame that ends in its own CRC, high byte first, has a CRC of zero. */
static uint16_t update_crc(uint16_t crc, uint8_t byte)
{
    uint32_t x = (uint32_t)(crc >> 8 ^ byte);
    x ^= x >> 4;
    return (uint16_t)((uint32_t)crc << 8 ^ x << 12 ^ x << 5 ^ x);
}

static uint16_t send_escaped(uint16_t crc, const uint8_t *bytes, size_t size)
{
    for (; size; size--, bytes++) {
        crc = update_crc(crc, *bytes);
        if (*bytes == END || *bytes == ESCAPE) board_send(ESCAPE);
        board_send(*bytes == END ? ESCAPED_END : *bytes == ESCAPE ? ESCAPED_ESCAPE : *bytes);
    }
    return crc;
}

static void send_frame(uint8_t kind, const void *body, size_t size)
{
    const uint8_t header[HEADER_BYTES] = {kind, sequence};
    board_send(END); /* terminates any preceding line noise */
    const uint16_t crc = send_escaped(send_escaped(0xFFFF, header, HEADER_BYTES), body, size);
    const uint8_t trailer[CRC_BYTES] = {(uint8_t)(crc >> 8), (uint8_t)crc};
    send_escaped(0, trailer, CRC_BYTES);
    board_send(END);
}

/* Waits for a valid frame and returns its size. A frame over FRAME_BYTES is stored truncated. */
static size_t receive_frame(void)
{
    for (;;) {
        size_t size = 0;
        uint16_t crc = 0xFFFF;
        for (uint8_t byte, previous = 0; (byte = board_receive()) != END; previous = byte) {
            if (byte == ESCAPE) continue;
            const uint8_t value = previous != ESCAPE ? byte : byte == ESCAPED_END ? END : ESCAPE;
            crc = update_crc(crc, value);
            if (size < FRAME_BYTES) frame[size] = value;
            size++;
        }
        if (size >= HEADER_BYTES + CRC_BYTES && crc == 0 && frame[0] < LINK_REPLY) return size;
    }
}

void link_reply(const void *body, size_t size)
{
    send_frame(LINK_REPLY, body, size);
    reply_count++;
}

void link_serve(link_handler *handler)
{
    int status = LINK_OK;
    for (int is_first = 1;; is_first = 0) {
        const size_t size = receive_frame();
        /* The host retries after a lost response. A request that may change state is not run twice. */
        const int is_retry = !is_first && frame[0] >= LINK_ADDON && frame[1] == sequence;
        if (!is_retry) {
            sequence = frame[1];
            reply_count = 0;
            status = size > FRAME_BYTES
                         ? LINK_BAD_SIZE
                         : handler(frame[0], frame + HEADER_BYTES, size - HEADER_BYTES - CRC_BYTES);
        }
        const uint8_t done_body[] = {(uint8_t)status, (uint8_t)reply_count, (uint8_t)(reply_count >> 8)};
        send_frame(LINK_DONE, done_body, sizeof done_body);
    }
}
