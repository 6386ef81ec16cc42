static int32_t get_key(float number)
{
    const union {
        float value;
        int32_t bits;
    } pun = {number};
    return pun.bits < 0 ? -(pun.bits & INT32_MAX) : pun.bits;
}
