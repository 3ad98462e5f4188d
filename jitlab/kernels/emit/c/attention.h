/* Templates for attention, which never holds more than a block of its scores. Each query has a lane
   of its own, so that the softmax needs no sum across lanes. A block is scores[key][query]. */

//: Head f32
/* One head's tensors. A mask or a result that nothing needs is null. */
typedef struct {
    Matrix q, k, v, mask, out, log_sum, grad, dq, dk, dv;
    i64 queries, keys, width;
    f32 scale;
    int causal;
} Head_$V;

//: room_to_attend f32
/* The scratch bytes that `attend` takes for so many queries, or `attend_backward` for so many keys. */
INLINE i64 room_to_attend_$V(i64 width, i64 queries, i64 keys) {
    return padded(4 * ((width + 64) * (2 * queries + 2 * keys + 512) + 4 * 96 * 64));
}

//: take f32
/* The next `count` floats of the scratch memory. */
INLINE f32 *take_$V(char **scratch, i64 count) {
    f32 *taken = (f32 *)*scratch;
    *scratch += padded(4 * count);
    return taken;
}

//: decay f32
/* exp(x) for an x that is not far above 0. It is 0 where it would be subnormal, which is slow. */
INLINE $V decay_$V($V x) {
    $V shifted = fma_$V(x, splat_$V(1.44269502f), splat_$V(0x1.8p23f + 127));
    $V y = exp_rest_$V(x, shifted - (0x1.8p23f + 127)) * ($V)(($I)shifted << 23);
    return ($V)(($I)y & ~(x < -87.0f));
}

//: is_tame f32
/* Whether some rows are so far from overflow that any sum of their products is finite. */
OUTLINE int is_tame_$V(Matrix x, i64 top, i64 bottom, i64 width) {
    $I wild = {0};
    for (i64 row = top; x.first && row < bottom; row++)
        for (i64 column = 0; column < width; column += $N) {
            $V part = load_masked_$V(row_of(x, row) + column, ramp_$I(column, 1) < (i32)width);
            wild |= ~(abs_$V(part) < 0x1p40f);
        }
    return !any_$I(wild);
}

//: visible_keys f32
/* How many of the `count` keys from `first` matter to the queries from `top` to `bottom`. If there is
   a mask, its block is left in `bias`. A masked key is skipped only if it would not give a NaN. */
OUTLINE i64 visible_keys_$V(const Head_$V *h, f32 *bias, i64 pitch, i64 first, i64 count, i64 top, i64 bottom) {
    if (h->causal) count = min(count, bottom - first);
    if (!h->mask.first || count <= 0) return count;
    if (bottom - top < pitch) fill_$V(($V *)bias, count * pitch / $N, splat_$V(-INFINITY));
    transpose_$V(bias, pitch, row_of(h->mask, top) + first, h->mask.stride, count, bottom - top);
    i64 end = count * pitch;
    while (end && !any_$I(load_$V(bias + end - $N) != -INFINITY)) end -= $N;
    const i64 seen = (end + pitch - 1) / pitch, width = h->width;
    const int skips = seen < count
        && is_tame_$V(h->q, top, bottom, width) && is_tame_$V(h->grad, top, bottom, width)
        && is_tame_$V(h->k, first + seen, first + count, width)
        && is_tame_$V(h->v, first + seen, first + count, width);
    return skips ? seen : count;
}

//: logit f32
/* The scores of one key, for the queries from `query` on, as the softmax sees them. */
INLINE $V logit_$V(Head_$V h, const f32 *scores, const f32 *bias, i64 at, i64 key, i64 query) {
    $V x = load_$V(scores + at) * h.scale;
    if (h.causal && key > query)
        x = select_$V(ramp_$I(0, 1) < (i32)min(key - query, $N), splat_$V(-INFINITY), x);
    return h.mask.first ? x + load_$V(bias + at) : x;
}

//: attend#x# f32
/* The results of the queries from `top` to `bottom`. Each query keeps its largest logit so far, and
   its sums shrink when that grows. As in torch, one whose keys are all masked gives zeros. */
OUTLINE void ${NAME}_$V(const Head_$V *head, i64 top, i64 bottom, char *scratch) {
    enum { PANEL = $VECTORS * $N, KEYS = 120, PITCH = KEYS + 24 };
    const Head_$V h = *head;
    const i64 width = h.width, lanes = (bottom - top + PANEL - 1) / PANEL * PANEL;
    f32 *queries = take_$V(&scratch, lanes * width), *mixed = take_$V(&scratch, lanes * width);
    f32 *largest = take_$V(&scratch, lanes), *total = take_$V(&scratch, lanes);
    f32 *scores = take_$V(&scratch, KEYS * PANEL), *bias = take_$V(&scratch, KEYS * PANEL);
    f32 *values = take_$V(&scratch, width * PITCH);
    pack_across_$V(($V *)queries, $VECTORS, row_of(h.q, top), h.q.stride, width, bottom - top);
    fill_$V(($V *)mixed, lanes * width / $N, ($V){0});
    fill_$V(($V *)total, lanes / $N, ($V){0});
    fill_$V(($V *)largest, lanes / $N, splat_$V(-INFINITY));
    const i64 keys = h.causal ? min(h.keys, bottom) : h.keys;
    for (i64 first = 0; first < keys; first += KEYS) {
        const i64 block = min(KEYS, keys - first);
        transpose_$V(values, PITCH, row_of(h.v, first), h.v.stride, width, block);
        for (i64 lane = 0; lane < lanes; lane += PANEL) {
            const i64 query = top + lane;
            const i64 count = visible_keys_$V(head, bias, PANEL, first, block, query, min(query + PANEL, bottom));
            if (count <= 0) continue;
            Panels panel = {queries + lane * width, width};
            multiply${ROWS}x${VECTORS}_$V(scores, PANEL, row_of(h.k, first), h.k.stride, panel, count, PANEL, width, 0);
            $V *logits = ($V *)scores, *sums = ($V *)(mixed + lane * width);
            $V *most = ($V *)(largest + lane), *all = ($V *)(total + lane);
            $V high[$VECTORS], shrink[$VECTORS], sum[$VECTORS];
            UNROLLED(v, $VECTORS) high[v] = most[v], sum[v] = ($V){0};
            for (i64 key = 0; key < count; key++)
                UNROLLED(v, $VECTORS) {
                    $V x = logit_$V(h, scores, bias, key * PANEL + v * $N, first + key, query + v * $N);
                    logits[key * $VECTORS + v] = x, high[v] = greater_$V(x, high[v]);
                }
            UNROLLED(v, $VECTORS) {
                $V shift = ($V)(($I)high[v] & (high[v] != -INFINITY));
                shrink[v] = decay_$V(most[v] - shift), most[v] = high[v], high[v] = shift;
            }
            for (i64 at = 0; at < count * $VECTORS; at += $VECTORS)
                UNROLLED(v, $VECTORS) sum[v] += logits[at + v] = decay_$V(logits[at + v] - high[v]);
            UNROLLED(v, $VECTORS) all[v] = all[v] * shrink[v] + sum[v];
            for (i64 at = 0; first && at < width * $VECTORS; at += $VECTORS)
                UNROLLED(v, $VECTORS) sums[at + v] *= shrink[v];
            multiply${ROWS}x${VECTORS}_$V((f32 *)sums, PANEL, values, PITCH, (Panels){scores, count}, width, PANEL, count, 1);
        }
    }
    for (i64 lane = 0; lane < bottom - top; lane += $N) {
        $V sum = load_$V(total + lane), *sums = ($V *)(mixed + lane / PANEL * PANEL * width + lane % PANEL);
        const $V share = select_$V(sum == 0, ($V){0}, 1 / sum);
        const i64 count = min($N, bottom - top - lane);
        for (i64 at = 0; at < width; at++) sums[at * $VECTORS] *= share;
        if (h.out.first) transpose_$V(row_of(h.out, top + lane), h.out.stride, (f32 *)sums, PANEL, count, width);
        const $V log_sum = select_$V(sum == 0, ($V){0}, load_$V(largest + lane) + log_$V(sum));
        if (h.log_sum.first) store_strided_$V(row_of(h.log_sum, top + lane), h.log_sum.stride, log_sum, count);
    }
}

//: attend_backward#x# f32
/* The gradients of one head. It works out each block of weights again, from the logs of their sums. */
OUTLINE void ${NAME}_$V(const Head_$V *head, char *scratch) {
    enum { PANEL = 2 * $N, QUERIES = 64, KEYS = 96, PITCH = KEYS + 16 };
    const Head_$V h = *head;
    const i64 width = h.width, wide = (width + PANEL - 1) / PANEL * PANEL;
    f32 *dk = take_$V(&scratch, h.keys * wide), *dv = take_$V(&scratch, h.keys * wide);
    f32 *q_across = take_$V(&scratch, QUERIES * wide), *grad_across = take_$V(&scratch, QUERIES * wide);
    f32 *q_along = take_$V(&scratch, QUERIES * wide), *grad_along = take_$V(&scratch, QUERIES * wide);
    f32 *weights = take_$V(&scratch, KEYS * QUERIES), *slopes = take_$V(&scratch, KEYS * QUERIES);
    f32 *bias = take_$V(&scratch, KEYS * QUERIES), *panels = take_$V(&scratch, KEYS * QUERIES);
    f32 *dq = take_$V(&scratch, width * QUERIES), *keys_turned = take_$V(&scratch, width * PITCH);
    fill_$V(($V *)dk, h.keys * wide / $N, ($V){0});
    fill_$V(($V *)dv, h.keys * wide / $N, ($V){0});
    for (i64 top = 0; top < h.queries; top += QUERIES) {
        const i64 rows = min(QUERIES, h.queries - top), lanes = (rows + PANEL - 1) / PANEL * PANEL;
        pack_across_$V(($V *)q_across, 2, row_of(h.q, top), h.q.stride, width, rows);
        pack_across_$V(($V *)grad_across, 2, row_of(h.grad, top), h.grad.stride, width, rows);
        pack_along_$V(($V *)q_along, 2, row_of(h.q, top), h.q.stride, rows, width);
        pack_along_$V(($V *)grad_along, 2, row_of(h.grad, top), h.grad.stride, rows, width);
        /* The weighted mean of a query's slopes is its result's product with its gradient. */
        f32 mean[QUERIES] = {0}, log_sum[QUERIES] = {0};
        for (i64 row = 0; row < rows; row++) {
            $V sum = {0};
            for (i64 at = 0; at < width; at += $N) {
                const $I inside = ramp_$I(at, 1) < (i32)width;
                const $V out = load_masked_$V(row_of(h.out, top + row) + at, inside);
                sum = fma_$V(out, load_masked_$V(row_of(h.grad, top + row) + at, inside), sum);
            }
            mean[row] = sum_$V(sum)[0], log_sum[row] = *row_of(h.log_sum, top + row);
        }
        fill_$V(($V *)dq, width * QUERIES / $N, ($V){0});
        for (i64 first = 0; first < h.keys; first += KEYS) {
            const i64 count = visible_keys_$V(head, bias, QUERIES, first, min(KEYS, h.keys - first), top, top + rows);
            if (count <= 0) continue;
            multiply${ROWS}x2_$V(weights, QUERIES, row_of(h.k, first), h.k.stride, (Panels){q_across, width}, count, rows, width, 0);
            multiply${ROWS}x2_$V(slopes, QUERIES, row_of(h.v, first), h.v.stride, (Panels){grad_across, width}, count, rows, width, 0);
            for (i64 key = 0; key < count; key++)
                for (u64 lane = 0, at = key * QUERIES; lane < lanes; lane += $N, at += $N) {
                    $V x = logit_$V(h, weights, bias, at, first + key, top + lane);
                    $V weight = decay_$V(x - load_$V(log_sum + lane));
                    $V slope = weight * (load_$V(slopes + at) - load_$V(mean + lane)) * h.scale;
                    store_$V(weights + at, weight), store_$V(slopes + at, slope);
                    store_$V(panels + (lane / PANEL * count + key) * PANEL + lane % PANEL, slope);
                }
            transpose_$V(keys_turned, PITCH, row_of(h.k, first), h.k.stride, width, count);
            multiply${ROWS}x2_$V(dv + first * wide, wide, weights, QUERIES, (Panels){grad_along, rows}, count, width, rows, 1);
            multiply${ROWS}x2_$V(dk + first * wide, wide, slopes, QUERIES, (Panels){q_along, rows}, count, width, rows, 1);
            multiply${ROWS}x2_$V(dq, QUERIES, keys_turned, PITCH, (Panels){panels, count}, width, rows, count, 1);
        }
        if (h.dq.first) transpose_$V(row_of(h.dq, top), h.dq.stride, dq, QUERIES, rows, width);
    }
    if (h.dk.first) widen_$V(h.dk.first, h.dk.stride, dk, wide, h.keys, width);
    if (h.dv.first) widen_$V(h.dv.first, h.dv.stride, dv, wide, h.keys, width);
}
