// What a translated kernel sees of the emulator.
#include <fenv.h>
#include <stdint.h>

// Declared here because parsing <math.h> would take longer than compiling most kernels.
#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
UNARY(fabs) UNARY(sqrt) UNARY(exp2) UNARY(log2) UNARY(sin) UNARY(cos) UNARY(tanh)
UNARY(rint) UNARY(trunc) UNARY(floor) UNARY(ceil) BINARY(fmin) BINARY(fmax) BINARY(copysign)
float fmaf(float, float, float);
double fma(double, double, double);
#define isunordered __builtin_isunordered

#define ROUNDED(mode, type, value) \
  ({ fesetround(mode); volatile type rounded = (value); fesetround(FE_TONEAREST); rounded; })

// A generic address names its space in its top bits. Global addresses are the host's own.
#define SHARED (1ull << 60)
#define LOCAL (2ull << 60)
#define PARAMETER (3ull << 60)
#define CONSTANT (4ull << 60)

typedef union {
  uint8_t u8; uint16_t u16; uint32_t u32; uint64_t u64;
  int8_t s8; int16_t s16; int32_t s32; int64_t s64;
  float f32; double f64;
} Register;

typedef enum { READY, AT_BARRIER, AT_WARP_BARRIER, AT_SHUFFLE, DONE } State;
typedef enum { READ, WRITE, ATOMIC, COMPARE_AND_SWAP } Access;
typedef enum { UP, DOWN, BFLY, IDX } Shuffle;

// A cp.async that has been started and not waited for.
typedef struct {
  uint64_t to, from;
  int size, group, site;
} Copy;

typedef struct {
  uint32_t index, block_size, block, grid_size;
  Register *registers;
  uint8_t *local;

  // Where the thread is suspended.
  State state;
  int site;
  void *resume;
  uint32_t members, source_lane, offered, received;

  // What orders its accesses after those of others. Times are readings of a logical clock.
  uint32_t warp_synced_at, warp_synced_with;
  uint32_t fenced_at, barrier_before_fence;
  int did_atomic, acquired;

  Copy *copies;
  int pending_copies, committed_groups;
} Thread;

typedef struct {
  void (*run)(Thread *);
  int registers, local_bytes;
  const uint8_t *constants;
  int constant_bytes;
} Kernel;

// runtime.c
void *access_memory(Thread *, uint64_t address, int size, Access, int evict_first, int site);
void start_copy(Thread *, uint64_t to, uint64_t from, int size, int site);
void await_copies(Thread *, int groups_left);
void copy_local(Thread *, uint64_t to, uint64_t from, int size);
void fence(Thread *);
int choose_lane(Thread *, Shuffle, uint32_t lane, uint32_t limits);
void fault(Thread *, int site, const char *format, ...) __attribute__((noreturn));

// numbers.c
extern uint64_t error_seed;
uint64_t scrambled(uint64_t);
float approximate(double exact, double relative, double absolute), round_to_odd(double);
double upper_half(double);
float flush(float);
float from_f16(uint16_t), from_bf16(uint16_t);
uint16_t to_f16(float), to_bf16(float);
uint64_t saturate(double, int bits, int is_signed);
uint64_t extract_bits(uint64_t value, uint32_t position, uint32_t length, int is_signed);
uint64_t insert_bits(uint64_t field, uint64_t into, uint32_t position, uint32_t length);
uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector);
