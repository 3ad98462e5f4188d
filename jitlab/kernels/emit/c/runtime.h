/* Every translation unit starts with this. It includes no header, which keeps a build quick. */
typedef double f64;
typedef float f32;
typedef unsigned short bf16, f16;
typedef __INT64_TYPE__ i64;
typedef __UINT64_TYPE__ u64;
typedef int i32;
typedef unsigned u32;
typedef short i16;
typedef signed char i8;
typedef unsigned char u8, b8;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INT32_MIN (-__INT32_MAX__ - 1)
#define INT64_MIN (-__INT64_MAX__ - 1)
#define CONVERT __builtin_convertvector
/* Accumulators take turns, so that no addition has to wait for the one before it. */
#define ROTATE2(a, b, next) do { __auto_type last = next; a = b, b = last; } while (0)
#define ROTATE4(a, b, c, d, next) do { __auto_type last = next; a = b, b = c, c = d, d = last; } while (0)
#ifdef __clang__
#define SHUFFLE(a, b, integers, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#define UNOPTIMISED __attribute__((optnone))
#else
#define SHUFFLE(a, b, integers, ...) __builtin_shuffle(a, b, (integers){__VA_ARGS__})
#define UNOPTIMISED __attribute__((optimize("O0")))
#endif
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; i++)
/* An array stays in registers only if its loops are unrolled. Long ones would slow the build. */
#define UNROLLED_IF_SHORT(i, count, ...) do { \
    if (__builtin_constant_p(count) && count <= 12) UNROLLED(i, count) { __VA_ARGS__; } \
    else for (i64 i = 0; i < count; i++) { __VA_ARGS__; } \
} while (0)
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 clamp(i64 x, i64 low, i64 high) { return x < low ? low : min(x, high); }
/* Scratch arrays start at multiples of the longest vector, which is 16 lanes of 8 bytes. */
INLINE i64 padded(i64 bytes) { return (bytes + 127) & -128; }

/* OpenMP's entry points: what `#pragma omp parallel` and `#pragma omp barrier` compile to. Calling
   them by name runs kernels on torch's own threads, even if the compiler has another runtime. */
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
void GOMP_barrier(void);
int omp_get_thread_num(void);
int omp_get_num_threads(void);

enum { OK, INDEX_OUT_OF_RANGE, OUT_OF_MEMORY };

/* One thread's place among those that run a kernel. */
typedef struct {
    int thread, threads;
    char *scratch; /* its own; the next thread's is `scratch_bytes` further on */
    i64 scratch_bytes;
    int *status;
    i64 *claimed;
} Team;

typedef struct { i64 start, end; } Range;

/* This thread's part of range(count). It starts at a multiple of `multiple`. */
INLINE Range share(const Team *team, i64 count, i64 multiple) {
    u64 units = (count + multiple - 1) / multiple;
    return (Range){min(units * team->thread / team->threads * multiple, count),
                   min(units * (team->thread + 1) / team->threads * multiple, count)};
}

/* The next task that no thread has taken. It suits tasks of unequal lengths. */
INLINE i64 claim(const Team *team) { return __atomic_fetch_add(team->claimed, 1, __ATOMIC_RELAXED); }

/* A multiple of `unit` that cuts `extent` into the fewest, nearly equal parts of at most `most`. */
INLINE i64 even_part(i64 extent, i64 most, i64 unit) {
    const i64 units = (extent + most - 1) / most * unit;
    return units ? (extent + units - 1) / units * unit : most;
}

/* Rows of memory that will soon be read or written. A list of them ends with an empty one. */
typedef struct { const void *first; i64 stride_bytes, rows, bytes; int written; } Region;

INLINE void fetch_part(const Region *region, u32 part, u32 parts) {
    for (; region->first; region++)
        for (u32 row = region->rows * part / parts, end = region->rows * (part + 1) / parts; row < end; row++) {
            const char *first = (const char *)region->first + row * region->stride_bytes;
            for (const char *line = first; line < first + region->bytes; line += 64)
                region->written ? __builtin_prefetch(line, 1, 2) : __builtin_prefetch(line, 0, 2);
        }
}

/* The packed operand of a product, whose panels are `depth` deep. If they are not in a cache yet,
   the part that is needed next lies `ahead` by so many elements. The memory that is `wanted` once
   the product is done is fetched while it is being worked out. */
typedef struct { const void *first; i64 depth, ahead; const Region *wanted; } Panels;

typedef struct { f32 *first; i64 stride; } Matrix;
INLINE f32 *row_of(Matrix matrix, i64 row) { return matrix.first + row * matrix.stride; }

/* A bad index is reported once the kernel returns. Until then, element 0 stands in. */
INLINE i64 checked(const Team *team, i64 index, i64 size) {
    if ((u64)index < (u64)size) return index;
    __atomic_store_n(team->status, INDEX_OUT_OF_RANGE, __ATOMIC_RELAXED);
    return 0;
}

/* The processor's own prefetching does not look far enough ahead to keep up with memory. */
INLINE void stream(const void *next) { __builtin_prefetch((const char *)next + 8192); }

/* Fresh memory faults on every page, which can take longer than the kernel. As NumPy does for its
   arrays, ask Linux for huge pages within a large result. */
INLINE void prefer_huge_pages(void *memory, i64 bytes) {
#ifdef __linux__
    extern int madvise(void *, __SIZE_TYPE__, int);
    const i64 huge = 2 << 20, start = ((i64)memory + huge - 1) & -huge, MADV_HUGEPAGE = 14;
    if (bytes >= 4 * huge) madvise((void *)start, ((i64)memory + bytes - start) & -huge, MADV_HUGEPAGE);
#endif
}

typedef union { void *as_pointer; i64 as_i64; f64 as_f64; } Argument;
typedef void Kernel(const Team *, const Argument *);
typedef struct { Kernel *kernel; const Argument *args; Team team; } Job;

static void join_team(void *shared) {
    Job job = *(Job *)shared;
    job.team.thread = omp_get_thread_num();
    job.team.threads = omp_get_num_threads();
    job.team.scratch += job.team.thread * job.team.scratch_bytes;
    job.kernel(&job.team, job.args);
}

OUTLINE int launch(Kernel *kernel, const Argument *args, int threads, i64 scratch_bytes) {
    int status = OK;
    i64 claimed = 0;
    void *memory = scratch_bytes ? __builtin_malloc(threads * scratch_bytes + 127) : 0;
    if (scratch_bytes && !memory) return OUT_OF_MEMORY;
    Job job = {kernel, args, {0, 1, (char *)padded((i64)memory), scratch_bytes, &status, &claimed}};
    if (threads == 1) kernel(&job.team, args);
    else GOMP_parallel(join_team, &job, threads, 0);
    __builtin_free(memory);
    return status;
}

/* One kernel of a run. The status of a failure also says which kernel failed. */
#define STEP(number, launch_kernel, ...) do { \
    int status = launch_kernel((Argument[]){__VA_ARGS__}, threads); \
    if (status) return status | number << 2; \
} while (0)
