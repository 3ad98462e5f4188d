/* Templates for vector helpers. library.py copies in those that a kernel names, and says how to
   read them. For f32x8: $V is f32x8, $T is f32, $N is 8, and $I is i32x8, the integers as wide. */

//: load any
INLINE $V load_$V(const $T *p) { $V x; __builtin_memcpy(&x, p, sizeof x); return x; }

//: store any
INLINE void store_$V($T *p, $V x) { __builtin_memcpy(p, &x, sizeof x); }

//: splat any
INLINE $V splat_$V($T x) { return ($V){EACH(x)}; }

//: ramp i32 i64
INLINE $V ramp_$V($T first, $T step) { return first + ($V){EACH(LANE)} * step; }

//: load_strided any
INLINE $V load_strided_$V(const $T *p, i64 stride) { return ($V){EACH(p[LANE * stride])}; }

//: store_strided any
INLINE void store_strided_$V($T *p, i64 stride, $V x, int count) {
    if (count == $N) EACH(p[LANE * stride] = x[LANE]);
    else for (int lane = 0; lane < count; lane++) p[lane * stride] = x[lane];
}

//: load_strided_masked any
INLINE $V load_strided_masked_$V(const $T *p, i64 stride, i32x$N mask) {
    if (!any_i32x$N(~mask)) return load_strided_$V(p, stride);
    return any_i32x$N(mask) ? load_some_$V(p, stride, mask) : ($V){0};
}

//: load_some any
OUTLINE $V load_some_$V(const $T *p, i64 stride, i32x$N mask) {
    return ($V){EACH(mask[LANE] ? p[LANE * stride] : 0)};
}

//: gather any
OUTLINE $V gather_$V(const $T *p, i64x$N offsets, i32x$N mask) {
    return ($V){EACH(mask[LANE] ? p[offsets[LANE]] : 0)};
}

//: load_masked f32x8 i32x8 if __AVX2__
INLINE $V load_masked_$V(const $T *p, i32x8 mask) {
    return ($V)__builtin_ia32_maskloadps256((const f32x8 *)p, mask);
}
//: load_masked f32x16 i32x16 if __AVX512DQ__
INLINE $V load_masked_$V(const $T *p, i32x16 mask) {
    return ($V)__builtin_ia32_loadups512_mask(
        (const f32 *)p, (f32x16){0}, __builtin_ia32_cvtd2mask512(mask));
}
//: load_masked any
INLINE $V load_masked_$V(const $T *p, i32x$N mask) {
    if (!any_i32x$N(~mask)) return load_$V(p);
    return any_i32x$N(mask) ? load_some_$V(p, 1, mask) : ($V){0};
}

//: store_first f32x16 i32x16 if __AVX512F__
INLINE void store_first_$V($T *p, $V x, int count) {
    __builtin_ia32_storeups512_mask((f32 *)p, (f32x16)x, (1 << count) - 1);
}
//: store_first any
INLINE void store_first_$V($T *p, $V x, int count) { __builtin_memcpy(p, &x, count * sizeof *p); }

//: zip_low any
INLINE $V zip_low_$V($V a, $V b) { return SHUFFLE(a, b, $I, 0, 4, 1, 5); }

//: zip_high any
INLINE $V zip_high_$V($V a, $V b) { return SHUFFLE(a, b, $I, 2, 6, 3, 7); }

//: transpose f32x8 f32x16 if __AVX__
/* to[row][column] = from[column][row], in squares of 8. The last ones may overlap those before. */
OUTLINE void transpose_$V(f32 *to, i64 pitch, const f32 *from, i64 stride, i64 rows, i64 columns) {
    if (rows < 8 || columns < 8) return transpose_f32x4(to, pitch, from, stride, rows, columns);
    for (i64 left = 0; left < columns; left += 8)
        for (i64 top = 0, column = min(left, columns - 8); top < rows; top += 8) {
            const i64 row = min(top, rows - 8);
            f32x8 a[8], b[8];
            UNROLLED(i, 8) a[i] = load_f32x8(&from[(column + i) * stride + row]);
            UNROLLED(i, 4) {
                b[i] = SHUFFLE(a[i], a[i + 4], i32x8, 0, 1, 2, 3, 8, 9, 10, 11);
                b[i + 4] = SHUFFLE(a[i], a[i + 4], i32x8, 4, 5, 6, 7, 12, 13, 14, 15);
            }
            UNROLLED(round, 2) {
                UNROLLED(i, 4) {
                    const int j = i / 2 * 4 + i % 2;
                    a[2 * i] = SHUFFLE(b[j], b[j + 2], i32x8, 0, 8, 1, 9, 4, 12, 5, 13);
                    a[2 * i + 1] = SHUFFLE(b[j], b[j + 2], i32x8, 2, 10, 3, 11, 6, 14, 7, 15);
                }
                UNROLLED(i, 8) b[i] = a[i];
            }
            UNROLLED(i, 8) store_f32x8(&to[(row + i) * pitch + column], b[i]);
        }
}
//: transpose any
/* to[row][column] = from[column][row] */
OUTLINE void transpose_$V($T *to, i64 pitch, const $T *from, i64 stride, i64 rows, i64 columns) {
    for (i64 column = 0; column < (columns & -4); column += 4)
        for (i64 row = 0; row < (rows & -4); row += 4) {
            const $T *p = &from[column * stride + row];
            ${T}x4 a = load_${T}x4(p), b = load_${T}x4(p + stride);
            ${T}x4 c = load_${T}x4(p + 2 * stride), d = load_${T}x4(p + 3 * stride);
            ${T}x4 e = zip_low_${T}x4(a, c), f = zip_high_${T}x4(a, c);
            ${T}x4 g = zip_low_${T}x4(b, d), h = zip_high_${T}x4(b, d);
            store_${T}x4(&to[row * pitch + column], zip_low_${T}x4(e, g));
            store_${T}x4(&to[(row + 1) * pitch + column], zip_high_${T}x4(e, g));
            store_${T}x4(&to[(row + 2) * pitch + column], zip_low_${T}x4(f, h));
            store_${T}x4(&to[(row + 3) * pitch + column], zip_high_${T}x4(f, h));
        }
    for (i64 row = 0; row < rows; row++)
        for (i64 column = row < (rows & -4) ? columns & -4 : 0; column < columns; column++)
            to[row * pitch + column] = from[column * stride + row];
}

//: any i32x8 if __AVX__
INLINE int any_$V($V mask) { return __builtin_ia32_movmskps256((f32x8)mask); }
//: any i32x16 if __AVX512DQ__
INLINE int any_$V($V mask) { return __builtin_ia32_cvtd2mask512(mask); }
//: any i32
INLINE int any_$V($V mask) {
    HALVES(mask |= ($V){EACH(mask[LANE ^ HALF])};)
    return mask[0];
}

//: checked i64
OUTLINE $V checked_$V(const Team *team, $V x, i64 size, int count) {
    for (int lane = 0; lane < count; lane++) x[lane] = checked(team, x[lane], size);
    return x;
}

/* Types that are narrower in memory: unpack after a load, pack before a store. `narrow` gives the
   value that both together would. */

//: unpack f32
INLINE $V unpack_$V($V x) { return x; }
//: unpack bf16
INLINE f32x$N unpack_$V($V x) { return (f32x$N)(extend_$V(x) << 16); }
//: unpack f16x8 f16x16 if __F16C__ && ($N == 8 || __AVX512F__)
INLINE f32x$N unpack_$V($V x) { f32x$N y; __asm__("vcvtph2ps %1, %0" : "=v"(y) : "v"(x)); return y; }
//: unpack f16x4 if __aarch64__
INLINE f32x4 unpack_$V($V x) { f32x4 y; __asm__("fcvtl %0.4s, %1.4h" : "=w"(y) : "w"(x)); return y; }
//: unpack f16
INLINE f32x$N unpack_$V($V x) {
    i32x$N bits = extend_$V(x), size = (bits & 0x7fff) << 13;
    i32x$N finite = (i32x$N)((f32x$N)size * 0x1p112f);
    return (f32x$N)(finite | ((size >= 0x0f800000) & 0x7f800000) | (bits & 0x8000) << 16);
}
//: unpack b8
INLINE i32x$N unpack_$V($V x) { return extend_$V(x) > 0; }
//: unpack u8
INLINE i32x$N unpack_$V($V x) { return extend_$V(x); }
//: unpack i8 i16
INLINE i32x$N unpack_$V($V x) { return narrow_$V(extend_$V(x)); }

//: pack bf16
INLINE $V pack_$V(f32x$N x) { return truncate_$V((u32x$N)nudge_$V(x) >> 16); }
//: pack f16x8 f16x16 if __F16C__ && ($N == 8 || __AVX512F__)
INLINE $V pack_$V(f32x$N x) { $V y; __asm__("vcvtps2ph $$0, %1, %0" : "=v"(y) : "v"(x)); return y; }
//: pack f16x4 if __aarch64__
INLINE $V pack_$V(f32x4 x) { $V y; __asm__("fcvtn %0.4h, %1.4s" : "=w"(y) : "w"(x)); return y; }
//: pack f16
INLINE $V pack_$V(f32x$N x) {
    i32x$N size = (i32x$N)abs_f32x$N(x), sign = (i32x$N)x >> 16 & 0x8000;
    i32x$N subnormal = (i32x$N)((f32x$N)size + 0.5f) - 0x3f000000;
    i32x$N normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    i32x$N half = select_i32x$N(size < 0x38800000, subnormal, normal);
    half = select_i32x$N(size >= 0x47800000, 0x7c00 | ((x != x) & 0x200), half);
    return truncate_$V((u32x$N)(half | sign));
}
//: pack b8
INLINE $V pack_$V(i32x$N x) { return truncate_$V((u32x$N)x >> 31); }
//: pack u8 i8 i16
INLINE $V pack_$V(i32x$N x) { return truncate_$V((u32x$N)x & ((1 << 8 * sizeof($T)) - 1)); }

//: narrow bf16
INLINE f32x$N narrow_$V(f32x$N x) { return (f32x$N)(nudge_$V(x) & -0x10000); }
//: narrow f16
INLINE f32x$N narrow_$V(f32x$N x) { return unpack_$V(pack_$V(x)); }
//: narrow u8
INLINE i32x$N narrow_$V(i32x$N x) { return x & 0xff; }
//: narrow i8 i16
INLINE i32x$N narrow_$V(i32x$N x) { return x << (32 - 8 * sizeof($T)) >> (32 - 8 * sizeof($T)); }

//: nudge bf16
/* The upper half of the result is x rounded to the nearest bfloat16, ties to even. */
INLINE i32x$N nudge_$V(f32x$N x) {
    i32x$N bits = (i32x$N)x;
    return (bits + 0x7fff + (bits >> 16 & 1)) | (x != x);
}

//: extend bf16x8 f16x8 i16x8 if __AVX2__
INLINE i32x8 extend_$V($V x) { i32x8 y; __asm__("vpmovzxwd %1, %0" : "=x"(y) : "x"(x)); return y; }
//: extend bf16x16 f16x16 i16x16 if __AVX512F__
INLINE i32x16 extend_$V($V x) { i32x16 y; __asm__("vpmovzxwd %1, %0" : "=v"(y) : "v"(x)); return y; }
//: extend b8x8 u8x8 i8x8 if __AVX2__
INLINE i32x8 extend_$V($V x) {
    i32x8 y;
    __asm__("vpmovzxbd %1, %0" : "=x"(y) : "x"((i64x2){(i64)x}));
    return y;
}
//: extend b8x16 u8x16 i8x16 if __AVX512F__
INLINE i32x16 extend_$V($V x) { i32x16 y; __asm__("vpmovzxbd %1, %0" : "=v"(y) : "v"(x)); return y; }
//: extend any
INLINE i32x$N extend_$V($V x) { return CONVERT(x, i32x$N); }

//: truncate bf16x8 f16x8 i16x8 if __AVX2__
INLINE $V truncate_$V(u32x8 x) {
    i32x4 low = __builtin_ia32_vextractf128_si256((i32x8)x, 0);
    i32x4 high = __builtin_ia32_vextractf128_si256((i32x8)x, 1);
    return ($V)__builtin_ia32_packusdw128(low, high);
}
//: truncate b8x8 u8x8 i8x8 if __AVX2__
INLINE $V truncate_$V(u32x8 x) {
    i16x8 words = truncate_i16x8(x);
    return ($V)((i64x2)__builtin_ia32_packuswb128(words, words))[0];
}
//: truncate any
INLINE $V truncate_$V(u32x$N x) { return CONVERT(x, $V); }

/* Arithmetic. A mask is an i32 vector of 0 and -1. */

//: select f32x8 i32x8 if __AVX2__
INLINE $V select_$V(i32x8 mask, $V yes, $V no) {
    return ($V)__builtin_ia32_blendvps256((f32x8)no, (f32x8)yes, (f32x8)mask);
}
//: select any
INLINE $V select_$V(i32x$N mask, $V yes, $V no) {
    $I wide = CONVERT(mask, $I);
    return ($V)((($I)yes & wide) | (($I)no & ~wide));
}

//: abs f32 f64
INLINE $V abs_$V($V x) { return ($V)(($I)x & ~($I)splat_$V(-0.0)); }
//: abs i32 i64
INLINE $V abs_$V($V x) { return (x ^ (x < 0)) - (x < 0); }

//: copysign f32 f64
INLINE $V copysign_$V($V x, $V y) { return ($V)(($I)abs_$V(x) | (($I)y & ($I)splat_$V(-0.0))); }

/* `greater` and `lesser` give b if it is NaN. `maximum` and `minimum` give NaN if either is. */

//: greater f32x8 f64x4 f32x16 f64x8 if __AVX__ && ($BYTES == 32 || __AVX512F__)
INLINE $V greater_$V($V a, $V b) { $V y; __asm__("vmax$X86 %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); return y; }
//: greater f32x4 f64x2 if __aarch64__
INLINE $V greater_$V($V a, $V b) { $V y; __asm__("fmax %0.$ARM, %1.$ARM, %2.$ARM" : "=w"(y) : "w"(a), "w"(b)); return y; }
//: greater any
INLINE $V greater_$V($V a, $V b) { return select_$V(CONVERT(a > b, i32x$N), a, b); }

//: lesser f32x8 f64x4 f32x16 f64x8 if __AVX__ && ($BYTES == 32 || __AVX512F__)
INLINE $V lesser_$V($V a, $V b) { $V y; __asm__("vmin$X86 %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); return y; }
//: lesser f32x4 f64x2 if __aarch64__
INLINE $V lesser_$V($V a, $V b) { $V y; __asm__("fmin %0.$ARM, %1.$ARM, %2.$ARM" : "=w"(y) : "w"(a), "w"(b)); return y; }
//: lesser any
INLINE $V lesser_$V($V a, $V b) { return select_$V(CONVERT(a < b, i32x$N), a, b); }

//: maximum any
INLINE $V maximum_$V($V a, $V b) { return ($V)(($I)greater_$V(b, a) | (b != b)); }

//: minimum any
INLINE $V minimum_$V($V a, $V b) { return ($V)(($I)lesser_$V(b, a) | (b != b)); }

//: sqrt f32x8 f64x4 f32x16 f64x8 if __AVX__ && ($BYTES == 32 || __AVX512F__)
INLINE $V sqrt_$V($V x) { __asm__("vsqrt$X86 %0, %0" : "+v"(x)); return x; }
//: sqrt f32x4 f64x2 if __aarch64__
INLINE $V sqrt_$V($V x) { __asm__("fsqrt %0.$ARM, %0.$ARM" : "+w"(x)); return x; }
//: sqrt f32 f64
INLINE $V sqrt_$V($V x) { return ($V){EACH(__builtin_sqrt$F(x[LANE]))}; }

//: fma f32x8 if __FMA__
INLINE $V fma_$V($V a, $V b, $V c) { return __builtin_ia32_vfmaddps256(a, b, c); }
//: fma f32x16 if __AVX512F__
INLINE $V fma_$V($V a, $V b, $V c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4); }
//: fma f32x4 if __FMA__
INLINE $V fma_$V($V a, $V b, $V c) { return __builtin_ia32_vfmaddps(a, b, c); }
//: fma f32x4 if __aarch64__
INLINE $V fma_$V($V a, $V b, $V c) { __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b)); return c; }
//: fma f32
INLINE $V fma_$V($V a, $V b, $V c) {
    return CONVERT(CONVERT(a, f64x$N) * CONVERT(b, f64x$N) + CONVERT(c, f64x$N), $V);
}

//: rint f32 f64
INLINE $V rint_$V($V x) {
    const $T whole = sizeof($T) == 4 ? 0x1p23 : 0x1p52; /* from here on, there are no fractions */
    $V size = abs_$V(x);
    return select_$V(CONVERT(size < whole, i32x$N), copysign_$V(size + whole - whole, x), x);
}

//: floor f32 f64
INLINE $V floor_$V($V x) { $V y = rint_$V(x); return y - ($V)(($I)splat_$V(1) & (y > x)); }

//: ceil f32 f64
INLINE $V ceil_$V($V x) { return -floor_$V(-x); }

//: trunc f32 f64
INLINE $V trunc_$V($V x) { return copysign_$V(floor_$V(abs_$V(x)), x); }

/* Reductions. `sum_f32x8` leaves the sum of all lanes in each of them. `team_sum_f32x8` leaves in
   every thread's array the sums over all threads, added in an order that does not vary. */

//: sum,prod,amax,amin any
INLINE $V ${NAME}_$V($V x) {
    $V y;
    HALVES(y = ($V){EACH(x[LANE ^ HALF])}, x = $COMBINE;)
    return x;
}

//: team_sum,team_prod,team_amax,team_amin any
OUTLINE void ${NAME}_$V(const Team *team, $V *mine, i64 count) {
    if (team->threads == 1) return;
    i64 apart = team->scratch_bytes / sizeof *mine;
    $V *all = mine - team->thread * apart;
    Range slots = share(team, count, 1);
    GOMP_barrier();
    for (i64 slot = slots.start; slot < slots.end; slot++) {
        $V x = all[slot], y;
        for (int t = 1; t < team->threads; t++) y = all[t * apart + slot], x = $COMBINE;
        for (int t = 0; t < team->threads; t++) all[t * apart + slot] = x;
    }
    GOMP_barrier();
}

//: fill any
INLINE void fill_$V($V *array, i64 count, $V x) {
    UNROLLED_IF_SHORT(i, count, array[i] = x);
}

//: accumulate any
/* Kahan's summation. Once the total is infinite there is no rounding error to carry. */
INLINE void accumulate_$V($V *total, $V *lost, $V x) {
    $V term = x + *lost, sum = *total + term, error = term - (sum - *total);
    *lost = ($V)(($I)error & (error - error == 0));
    *total = sum;
}

//: flush any
/* `sums` holds a block's sums, then the totals, then what those lost to rounding. */
INLINE void flush_$V($V *sums, i64 count) {
    UNROLLED_IF_SHORT(i, count,
        accumulate_$V(&sums[count + i], &sums[2 * count + i], sums[i]);
        sums[i] = ($V){0});
}

//: finish any
INLINE void finish_$V($V *sums, i64 count) {
    UNROLLED_IF_SHORT(i, count, sums[i] = sums[i] + sums[2 * count + i] + sums[count + i]);
}
