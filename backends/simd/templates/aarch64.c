/* ---- NEON, with and without the dot product, and any other architecture ---- */

/* A tile's sums stay in registers. Up to MAX_TAIL_POSITIONS are faster in smaller tiles. */
#define TILE_POSITIONS(block_count) 6
enum { TILE_BLOCKS = 1, MAX_TAIL_POSITIONS = 4 };

/* `accumulate_step` adds to each sum the dot product of `inputs` and the weights in its lane. */
#if defined(ISA_DOTPROD)
typedef uint32v step_inputs;

STATIC_INLINE step_inputs load_step_inputs(const operand *inputs) { return (uint32v){0} + load_word(inputs); }

STATIC_INLINE uint32v accumulate_step(uint32v sums, step_inputs inputs, weight_vector weights)
{
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(inputs), "w"(weights));
    return sums;
}
#else
typedef operand_vector step_inputs;

STATIC_INLINE step_inputs load_step_inputs(const operand *inputs) { return (operand_vector){0} + *inputs; }

STATIC_INLINE uint32v accumulate_step(uint32v sums, step_inputs inputs, weight_vector weights)
{
    return sums + (uint32v)(__builtin_convertvector(inputs, int32v) * __builtin_convertvector(weights, int32v));
}
#endif

STATIC_INLINE uint32v accumulate_lanes(uint32v sums, operand_vector inputs, int32v weights)
{
    typedef VECTOR(int16_t, LANE_COUNT) int16v; /* narrow factors select SMLAL */
    const int32v factors = __builtin_convertvector(__builtin_convertvector(weights, int16v), int32v);
    return sums + (uint32v)(__builtin_convertvector(inputs, int32v) * factors);
}

/* Return x * multiplier / 2^31, with ties rounded up. */
STATIC_INLINE int32v multiply_high(int32v x, int32v multiplier)
{
#if defined(__aarch64__)
    __asm__("sqrdmulh %0.4s, %1.4s, %2.4s" : "=w"(x) : "w"(x), "w"(multiplier));
    return x;
#else
    typedef VECTOR(int64_t, LANE_COUNT) int64v;
    const int64v products = __builtin_convertvector(x, int64v) * __builtin_convertvector(multiplier, int64v);
    return __builtin_convertvector((products + (1 << 30)) >> 31, int32v);
#endif
}

/* Return `multiply_high` / 2^shift, with ties rounded up. */
STATIC_INLINE int32v multiply_and_shift(int32v x, int32v multiplier, int32v shift)
{
    x = multiply_high(x, multiplier);
#if defined(__aarch64__)
    __asm__("srshl %0.4s, %1.4s, %2.4s" : "=w"(x) : "w"(x), "w"(-shift));
    return x;
#else
    return ((x >> (shift - 1)) + 1) >> 1;
#endif
}
