/* ---- SSE2, AVX2 and AVX-512 VNNI ---- */

/* A tile's sums stay in registers. Up to MAX_TAIL_POSITIONS are faster in smaller tiles. */
#if defined(ISA_AVX512VNNI)
#define TILE_POSITIONS(block_count) ((block_count) > 2 ? 6 : (block_count) > 1 ? 8 : 12)
enum { TILE_BLOCKS = 4, MAX_TAIL_POSITIONS = 2 };
#elif defined(ISA_AVX2_BYTES)
#define TILE_POSITIONS(block_count) 4
enum { TILE_BLOCKS = 1, MAX_TAIL_POSITIONS = 3 };
#elif defined(ISA_AVX2)
#define TILE_POSITIONS(block_count) 6
enum { TILE_BLOCKS = 1, MAX_TAIL_POSITIONS = 4 };
#else
#define TILE_POSITIONS(block_count) 2
enum { TILE_BLOCKS = 1, MAX_TAIL_POSITIONS = 1 };
#endif

typedef uint32v step_inputs;

STATIC_INLINE step_inputs load_step_inputs(const operand *inputs) { return (uint32v){0} + load_word(inputs); }

/* Add to each sum the dot product of the operands and the weights in its lane. Volatile
 * assembly keeps the compiler from reordering a tile, which would spill its sums. */
STATIC_INLINE uint32v accumulate_step(uint32v sums, step_inputs inputs, weight_vector weights)
{
#if defined(ISA_AVX512VNNI)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
#elif defined(ISA_AVX2_BYTES) /* the weights are such that no pair of products saturates */
    uint32v products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sums), "=&x"(products) : "x"(inputs), "x"(weights), "x"((uint32v){0} + 0x00010001));
#elif defined(ISA_AVX2)
    uint32v products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(inputs), "x"(weights));
#else
    sums += (uint32v)__builtin_ia32_pmaddwd128((weight_vector)inputs, weights);
#endif
    return sums;
}

/* The rest of each lane's operands are zero, so the weight's sign extension has no effect. */
STATIC_INLINE uint32v accumulate_lanes(uint32v sums, operand_vector inputs, int32v weights)
{
    typedef VECTOR(uint{{ 16 if isa.has_wide_operands else 8 }}_t, LANE_COUNT) unsigned_operands;
    return accumulate_step(sums, __builtin_convertvector((unsigned_operands)inputs, uint32v), (weight_vector)weights);
}

typedef VECTOR(uint64_t, LANE_COUNT / 2) uint64v;

/* Return the signed 64-bit products of the even lanes. */
STATIC_INLINE uint64v multiply_even_lanes(int32v a, int32v b)
{
#if defined(ISA_SSE2) /* has only the unsigned product */
    const uint64v correction = (uint64v)((uint32v)(a >> 31 & b) + (uint32v)(b >> 31 & a)) << 32;
    return ((uint64v)a & UINT32_MAX) * ((uint64v)b & UINT32_MAX) - correction;
#else
    uint64v products; /* in assembly, as the compiler expands it if a factor is loop-invariant */
    __asm__("vpmuldq %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    return products;
#endif
}

STATIC_INLINE int32v get_odd_lanes(int32v x)
{
    return __builtin_shufflevector(x, x{% for lane in range(isa.lane_count) %}, {{ lane // 2 * 2 + 1 }}{% endfor %});
}

STATIC_INLINE int32v interleave_high_words(uint64v even, uint64v odd)
{
    return __builtin_shufflevector((int32v)even, (int32v)odd{% for lane in range(1, isa.lane_count, 2) %}, {{ lane }}, {{ lane + isa.lane_count }}{% endfor %});
}

/* Return x * multiplier / 2^31, with ties rounded up. */
STATIC_INLINE int32v multiply_high(int32v x, int32v multiplier)
{
    const uint64v even = multiply_even_lanes(x, multiplier) + (1 << 30);
    const uint64v odd = multiply_even_lanes(get_odd_lanes(x), get_odd_lanes(multiplier)) + (1 << 30);
    return interleave_high_words(even + even, odd + odd);
}

/* Return `multiply_high` / 2^shift, with ties rounded up. One addition does both roundings. */
STATIC_INLINE int32v multiply_and_shift(int32v x, int32v multiplier, int32v shift)
{
    const uint64v half = (uint64v){0} + (1 << 30);
    const uint64v even = multiply_even_lanes(x, multiplier) + (half + (half << ((uint64v)shift & UINT32_MAX)));
    const uint64v odd = multiply_even_lanes(get_odd_lanes(x), get_odd_lanes(multiplier)) + (half + (half << ((uint64v)shift >> 32)));
    return interleave_high_words(even, odd) >> (shift - 1);
}
{% if isa.lane_count > 4 %}

/* Return the bytes of four vectors, after adding `zero_point` and saturating. */
STATIC_INLINE int8_register pack_vectors(const int32v *x, int16_t zero_point)
{
    VECTOR(int16_t, 2 * LANE_COUNT) halves[2];
    int32v words;
    UNROLL_FULL for (int i = 0; i < 2; i++) {
        __asm__("vpackssdw %2, %1, %0" : "=v"(halves[i]) : "v"(x[2 * i]), "v"(x[2 * i + 1]));
        halves[i] = __builtin_elementwise_add_sat(halves[i], (__typeof__(*halves)){0} + zero_point);
    }
    __asm__("vpacksswb %2, %1, %0" : "=v"(words) : "v"(halves[0]), "v"(halves[1]));
    /* Each instruction interleaves its operands in units of 128 bits. */
    return (int8_register)__builtin_shufflevector(words, words{% for v in range(4) %}{% for lane in range(v, isa.lane_count, 4) %}, {{ lane }}{% endfor %}{% endfor %});
}
{% endif %}
