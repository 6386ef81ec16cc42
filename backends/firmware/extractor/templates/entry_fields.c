    uint64_t time_ns;              /* the elapsed time when it joined its queue */
{% if is_linux %}
    cell_id next, older, newer;    /* in its bucket, and in its queue */
{% else %}
    uint32_t serial, queue_serial; /* `operation_count` when it was added, and when it joined its queue */
{% endif %}
    uint32_t tunnels[2];           /* GTP-U and some VXLAN fabrics use a different id for each direction */
    uint32_t sequence;             /* of its first packet */
{% if is_linux %}
    uint32_t addresses[2];         /* IPv4's; for IPv6, the id of a cell that holds both, and the hash */
    uint16_t ports[2];
{% else %}
    endpoint endpoints[2];
{% endif %}
    uint8_t queue, version, protocol;
