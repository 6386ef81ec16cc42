/* The two directions of a conversation may use different tunnels. */

#define NO_TUNNEL_ID 0xFFFFFFFFu /* of a direction that has had no packet */
#define MAX_REPLY_COST {{ 2 * tcp.MAX_WINDOW }}u

/* Returns the cost of matching the packet as the connection's first reply: 0 in the same tunnel. */
static uint32_t compute_reply_cost(const connection *conn, const packet *pkt)
{
    const uint32_t difference = conn->tunnels[0] ^ pkt->tunnel, cost = difference >> 24 == 0 ? 1 : 2;
    if (difference == 0) return 0;
    if (pkt->protocol != TCP) return conn->tunnels[0] & pkt->tunnel & DIRECTIONAL_BIT ? cost : UINT32_MAX;
    const uint32_t distance = (uint32_t)min_size(pkt->ack - conn->sequence, conn->sequence - pkt->ack);
    return pkt->flags & ACK && distance < MAX_REPLY_COST / 2 ? cost + 2 * distance : UINT32_MAX;
}
