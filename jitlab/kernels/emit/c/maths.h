/* The float32 functions that networks spend their time in. Each is within 4 ulp everywhere, and
   treats NaN, infinities, zeros and subnormals as C does. The polynomials are minimax fits.
   HORNER(x, a, b, c) is (a*x + b)*x + c. library.py finds every other function in torch or libm. */

//: exp_rest f32
/* exp(x - n ln 2), where n is the whole number that brings that nearest to 1. */
INLINE $V exp_rest_$V($V x, $V n) {
    $V r = fma_$V(n, splat_$V(1.90465421e-9f), fma_$V(n, splat_$V(-0.693147182f), x));
    return HORNER(r, 0.00828962f, 0.041898157f, 0.16667649f, 0.49999148f, 0.9999997f, 1.0f);
}

//: exp f32
INLINE $V exp_$V($V x) {
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. */
    $I vanishes = x < -104.0f;
    x = ($V)(($I)lesser_$V(splat_$V(89.0f), x) & ~vanishes);
    $V shifted = fma_$V(x, splat_$V(1.44269502f), splat_$V(0x1.8p23f + 254));
    $V y = exp_rest_$V(x, shifted - (0x1.8p23f + 254));
    /* 2^n as two factors, so that results overflow and turn subnormal where they should. */
    $I half = ($I)shifted >> 1;
    return y * ($V)(half << 23) * ($V)((($I)shifted - half) << 23 & ~vanishes);
}

//: expm1_near f32
/* expm1 for |x| < 88. Without `exact`, the error grows with x: for callers that then saturate. */
INLINE $V expm1_near_$V($V x, int exact) {
    $V shifted = fma_$V(x, splat_$V(1.44269502f), splat_$V(0x1.8p23f + 127));
    $V n = shifted - (0x1.8p23f + 127), scale = ($V)(($I)shifted << 23);
    $V r = fma_$V(n, splat_$V(-0.693147182f), x);
    if (exact) r = fma_$V(n, splat_$V(1.90465421e-9f), r);
    $V tail = HORNER(r, 0.0013870646f, 0.008366259f, 0.041667435f, 0.16666546f, 0.49999997f);
    return fma_$V(fma_$V(r * r, tail, r), scale, scale - 1.0f);
}

//: expm1 f32
INLINE $V expm1_$V($V x) {
    /* Near overflow, take a factor of e out first. The 1 is long lost to rounding there. */
    $I large = x > 80.0f;
    $V within = lesser_$V(splat_$V(89.0f), greater_$V(splat_$V(-20.0f), x));
    $V y = expm1_near_$V(within - ($V)(($I)splat_$V(1.0f) & large), 1);
    return copysign_$V(select_$V(large, y * 2.71828175f, y), x);
}

//: tanh f32
INLINE $V tanh_$V($V x) {
    $V size = lesser_$V(splat_$V(10.0f), abs_$V(x)), t = expm1_near_$V(size + size, 0);
    return copysign_$V(t / (t + 2.0f), x);
}

//: erf f32
INLINE $V erf_$V($V x) {
    /* erf(a) = -expm1(log(erfc(a))), and that logarithm is smooth all the way to where erf is 1. */
    $V a = lesser_$V(splat_$V(3.95f), abs_$V(x));
    $V slope = HORNER(a, -4.0380917e-05f, 0.00037882183f, -0.0012461783f, -0.000212616f, 0.019326027f, -0.10281569f, -0.63661635f, -0.12837921f);
    return copysign_$V(expm1_near_$V(fma_$V(a, slope, -a), 0), x);
}

//: log_normal f32
/* log(x * 2^-bias) for a positive, normal x. */
INLINE $V log_normal_$V($V x, $I bias) {
    $I exponent = (($I)x - 0x3f3504f3) >> 23; /* leaves a mantissa between sqrt(1/2) and sqrt(2) */
    $V f = ($V)(($I)x - (exponent << 23)) - 1.0f;
    $V tail = HORNER(f, 0.08737377f, -0.14308624f, 0.1491722f, -0.16570207f, 0.19962141f, -0.2500178f, 0.33333948f, -0.4999999f);
    return fma_$V(CONVERT(exponent - bias, $V), splat_$V(0.693147182f), fma_$V(f * f, tail, f));
}

//: log_edges f32
/* `y`, unless x is zero, negative, infinite or NaN. */
INLINE $V log_edges_$V($V x, $V y) {
    $V edge = select_$V(x == 0.0f, splat_$V(-INFINITY), ($V)(($I)x | (x < 0.0f)));
    return select_$V((x > 0.0f) & (x < INFINITY), y, edge);
}

//: log f32
INLINE $V log_$V($V x) {
    $I subnormal = x < 0x1p-126f;
    return log_edges_$V(x, log_normal_$V(select_$V(subnormal, x * 0x1p23f, x), subnormal & 23));
}

//: log1p f32
INLINE $V log1p_$V($V x) {
    $V sum = x + 1.0f, lost = x - (sum - 1.0f);
    return copysign_$V(log_edges_$V(sum, log_normal_$V(sum, ($I){0}) + lost / sum), x);
}

//: sine_of f32
/* sin(x - turns * pi), where the difference is within pi/2. Three parts of pi give it exactly. */
INLINE $V sine_of_$V($V x, $V turns) {
    $V r = fma_$V(turns, splat_$V(-3.14159274f), x);
    r = fma_$V(turns, splat_$V(3.43024902e-15f), fma_$V(turns, splat_$V(8.74227766e-8f), r));
    $V square = r * r;
    return fma_$V(r * square, HORNER(square, 2.605099e-06f, -0.00019809432f, 0.0083330665f, -0.1666666f), r);
}

//: sin f32
INLINE $V sin_$V($V x) {
    $V size = abs_$V(x);
    if (__builtin_expect(any_$I(size > 30000.0f), 0)) return library_sin_$V(x);
    $V shifted = fma_$V(size, splat_$V(0.318309873f), splat_$V(0x1.8p23f));
    $I sign = ($I)shifted << 31 ^ ($I)x ^ ($I)size;
    return ($V)(($I)sine_of_$V(size, shifted - 0x1.8p23f) ^ sign);
}

//: cos f32
INLINE $V cos_$V($V x) {
    $V size = abs_$V(x);
    if (__builtin_expect(any_$I(size > 30000.0f), 0)) return library_cos_$V(x);
    $V shifted = fma_$V(size, splat_$V(0.318309873f), splat_$V(0.5f)) + 0x1.8p23f;
    return ($V)(($I)sine_of_$V(size, shifted - 0x1.8p23f - 0.5f) ^ ($I)shifted << 31);
}
