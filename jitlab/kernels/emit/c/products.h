/* Templates for matrix products. One operand is read where it lies, an element at a time. The other
   is first copied into panels: strips a few vectors wide, each of which runs down the whole depth.
   Half precision is widened as it is copied, so all that is multiplied is float32, or pairs. */

//: widen f32 bf16 f16
/* to[row][column] = from[row][column] */
OUTLINE void widen_$V(f32 *to, i64 pitch, const $T *from, i64 stride, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row++, to += pitch, from += stride) {
        i64 column = 0;
        for (; column <= columns - $N; column += $N) {
            __builtin_prefetch(from + 4 * stride + column);
            store_f32x$N(to + column, unpack_$V(load_$V(from + column)));
        }
        if (column == columns) continue;
        $V rest = load_masked_$V(from + column, ramp_i32x$N(0, 1) < (i32)(columns - column));
        store_first_f32x$N(to + column, unpack_$V(rest), columns - column);
    }
}

//: copy_stretch f32 bf16 f16
/* to[k] = from[k], or 0 if the stretch is not `inside` its image. `to` has room for whole vectors. */
INLINE void copy_stretch_$V(f32 *to, const $T *from, i64 count, int inside) {
    i64 k = 0;
    for (; inside && k <= count - $N; k += $N) store_f32x$N(to + k, unpack_$V(load_$V(from + k)));
    for (const i32 end = inside ? count : 0; k < count; k += $N)
        store_f32x$N(to + k, unpack_$V(load_masked_$V(from + k, ramp_i32x$N(k, 1) < end)));
}

//: turn f32
/* to[row][column] = from[column][row] */
INLINE void turn_$V(f32 *to, i64 pitch, const f32 *from, i64 stride, i64 rows, i64 columns) {
    transpose_$V(to, pitch, from, stride, rows, columns);
}
//: turn bf16 f16
OUTLINE void turn_$V(f32 *to, i64 pitch, const $T *from, i64 stride, i64 rows, i64 columns) {
    f32 wide[8][256];
    for (i64 left = 0; left < columns; left += 8)
        for (i64 top = 0; top < rows; top += 256) {
            const i64 high = min(256, rows - top), across = min(8, columns - left);
            widen_$V(*wide, 256, from + left * stride + top, stride, across, high);
            transpose_f32x$N(to + top * pitch + left, pitch, *wide, 256, high, across);
        }
}

//: pack_along f32 bf16 f16
/* Panels of a matrix whose columns are neighbours in memory: from[k * stride + column]. */
OUTLINE void pack_along_$V(f32x$N *panels, i64 vectors, const $T *from, i64 stride, i64 depth, i64 columns) {
    const i64 width = vectors * $N, whole = columns / width;
    for (i64 k = 0; k < depth; k++, from += stride) {
        for (i64 column = 0; column < columns; column += 16) __builtin_prefetch(from + 8 * stride + column);
        for (i64 panel = 0; panel < whole; panel++)
            for (i64 v = 0; v < vectors; v++)
                panels[(panel * depth + k) * vectors + v] = unpack_$V(load_$V(from + panel * width + v * $N));
        if (whole * width < columns)
            for (i64 v = 0, column = whole * width; v < vectors; v++, column += $N)
                panels[(whole * depth + k) * vectors + v] =
                    unpack_$V(load_masked_$V(from + column, ramp_i32x$N(column, 1) < (i32)columns));
    }
}

//: pack_across f32 bf16 f16
/* Panels of a matrix whose columns run along memory: from[column * stride + k]. */
OUTLINE void pack_across_$V(f32x$N *panels, i64 vectors, const $T *from, i64 stride, i64 depth, i64 columns) {
    const i64 width = vectors * $N;
    for (i64 column = 0; column < columns; column += width, panels += depth * vectors) {
        /* What was left in unused lanes could be subnormal, which is slow. */
        if (column + width > columns) fill_f32x$N(panels, depth * vectors, (f32x$N){0});
        turn_$V((f32 *)panels, width, from + column * stride, stride, depth, min(width, columns - column));
    }
}

//: pack_lanes f32
/* One vector of a panel at `count` depths: to[k * step][lane] = from[k * stride + offsets[lane]],
   or 0 in the lanes that are not `inside`. */
OUTLINE void pack_lanes_$V($V *to, i64 step, const f32 *from, i64 stride, $I offsets, $I inside, i64 count) {
    if (!any_$I(inside & (offsets != ramp_$I(offsets[0], 1)))) {
        for (i64 k = 0; k < count; k++) to[k * step] = load_masked_$V(from + k * stride + offsets[0], inside);
        return;
    }
    if (!any_$I(~inside | (offsets != ramp_$I(offsets[0], 2)))) {
        for (i64 k = 0; k < count; k++) {
            const f32 *p = from + k * stride + offsets[0];
            to[k * step] = SHUFFLE(load_$V(p), load_$V(p + $N - 1), $I, EACH(2 * LANE + (2 * LANE >= $N)));
        }
        return;
    }
    offsets = select_$I(inside, offsets, amax_$I(offsets & inside)); /* where it is safe to read */
    for (i64 k = 0; k < count; k++, from += stride)
        to[k * step] = ($V)(($I)($V){EACH(from[offsets[LANE]])} & inside);
}

//: multiply_add f32 if __FMA__ || __aarch64__
INLINE $V multiply_add_$V($V a, $V b, $V c) { return fma_$V(a, b, c); }
//: multiply_add f32
INLINE $V multiply_add_$V($V a, $V b, $V c) { return a * b + c; }

/* Some processors multiply bfloat16 at twice the rate of float32. Each float then holds a pair of
   bfloat16 that are neighbours along the depth, and an odd depth ends in a zero. */

//: multiply_pairs_add f32
INLINE $V multiply_pairs_add_$V($V a, $V b, $V c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(b), "v"(a));
    return c;
}

//: pair_panels f32
/* Panels of widened bfloat16 become panels of pairs, in the same memory. */
OUTLINE void pair_panels_$V($V *panels, i64 vectors, i64 depth, i64 columns) {
    const u32x$N *from = (u32x$N *)panels;
    for (i64 column = 0; column < columns; column += vectors * $N, from += depth * vectors)
        for (i64 k = 0; k < depth; k += 2)
            for (i64 at = k * vectors; at < (k + 1) * vectors; at++)
                *panels++ = ($V)(k + 1 < depth ? from[at] >> 16 | from[at + vectors] : from[at] >> 16);
}

//: pair_lines f32
/* Rows of widened bfloat16 become rows of pairs, in the same memory. */
OUTLINE void pair_lines_$V(f32 *lines, i64 pitch, i64 rows, i64 depth) {
    for (i64 row = 0; row < rows; row++, lines += pitch) {
        lines[depth] = 0;
        for (i64 k = 0; k < depth; k += $N)
            store_bf16x$N((bf16 *)lines + k, truncate_bf16x$N((u32x$N)load_$V(lines + k) >> 16));
    }
}

//: multiply#x#,multiply_pairs#x# f32
/* tile[row][column] = the sum over k of a[row * stride + k] * panels[k][column], on top of what the
   tile holds if `adds`. The sums of $ROWS rows and $VECTORS vectors of columns stay in registers.
   The tile's rows have room for whole panels. */
OUTLINE void ${NAME}_$V(f32 *tile, i64 pitch, const f32 *a, i64 stride, Panels panels,
                        i64 rows, i64 columns, i64 depth, int adds) {
    /* Each block of rows asks for its share of the panels that come next. */
    const i64 blocks = (rows + $ROWS - 1) / $ROWS;
    const i64 pace = panels.ahead ? ($VECTORS * $BYTES + blocks - 1) / blocks : 0;
    const u32 parts = blocks * ((columns + $VECTORS * $N - 1) / ($VECTORS * $N));
    for (i64 row = 0, part = 0; row < rows; row += $ROWS) {
        const f32 *line[$ROWS];
        UNROLLED(r, $ROWS) line[r] = a + min(row + r, rows - 1) * stride;
        for (i64 column = 0; column < columns; column += $VECTORS * $N) {
            if (panels.wanted) fetch_part(panels.wanted, part++, parts);
            const f32 *panel = (const f32 *)panels.first + column * panels.depth;
            const char *next = (const char *)(panel + panels.ahead) + row / $ROWS * depth * pace;
            $V sums[$ROWS][$VECTORS];
            UNROLLED(r, $ROWS) UNROLLED(v, $VECTORS) sums[r][v] = ($V){0};
            for (i64 k = 0; k < depth;) {
                /* Weights come from far away, so the first panel asks for the next rows. */
                const i64 stop = column ? depth : min(k + 16, depth);
                if (!column) UNROLLED(r, $ROWS) __builtin_prefetch(line[r] + $ROWS * stride + k);
                _Pragma("GCC unroll 2") for (; k < stop; k++, panel += $VECTORS * $N, next += pace) {
                    __builtin_prefetch(next, 0, 2);
                    UNROLLED(r, $ROWS) {
                        const $V x = splat_$V(line[r][k]);
                        UNROLLED(v, $VECTORS) sums[r][v] = ${FAMILY}_add_$V(x, load_$V(panel + v * $N), sums[r][v]);
                    }
                }
            }
            UNROLLED(r, $ROWS) if (row + r < rows) UNROLLED(v, $VECTORS) {
                f32 *to = tile + (row + r) * pitch + column + v * $N;
                store_$V(to, adds ? load_$V(to) + sums[r][v] : sums[r][v]);
            }
        }
    }
}
