/* Common link types. Any other is given by its number in the list at tcpdump.org. */
#define {{ PREFIX }}_LINK_ETHERNET 1
#define {{ PREFIX }}_LINK_RAW_IP 101
#define {{ PREFIX }}_LINK_WIFI 105

typedef struct {
    uint8_t address[16]; /* IPv4 uses the first four */
    uint16_t port;
} {{ prefix }}_endpoint;
