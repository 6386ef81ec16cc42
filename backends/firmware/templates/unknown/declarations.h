/* An input is unknown if its distance to the training data exceeds this threshold. */
#define {{ PREFIX }}_UNKNOWN_THRESHOLD {{ detector.threshold }}u

/* The distance of the input of the last {{ prefix }}_run, and whether that input is unknown. */
uint32_t {{ prefix }}_get_distance(void);
int {{ prefix }}_is_unknown(void);
