/* The rules that fill a sample, and their constants. */

{% if is_sequence %}
#define PACKET_COUNT {{ options.count }}
{% endif %}
#define BYTES_START {{ options.row_bytes - options.length }} /* the offset of the sample's bytes in the input */
#define LENGTH {{ options.length }}
#define NO_TIMEOUT (1ull << 62) /* with no timeout, a session also spans connections */
#define TIMEOUT_NS {{ "%dull" % timeout_ns if timeout_ns else "NO_TIMEOUT" }}
#define WAIT_NS {{ wait_ns }}ull /* for a missing segment */
#define REUSE_NS {{ connections.REUSE_NS }}ull /* after a close, the same SYN again is a new connection */
{% if masks_headers %}

{% include "masks.c" %}
{% endif %}

{% include "tcp.c" %}

{% include "session_state.c" %}
{% if is_sequence %}

{% include "segmentation.c" %}

{% include "sequence.c" %}
{% endif %}
{% if masks_server_name %}

{% include "server_name_mask.c" %}
{% endif %}

{% include "reassembly.c" %}
