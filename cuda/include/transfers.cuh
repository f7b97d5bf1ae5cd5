// Moving vectors in ways that plain loads and stores do not offer.
#pragma once
#include "reduce.cuh"

// The launch's dynamic shared memory.
extern __shared__ __align__(16) char shared_memory[];
DEVICE Vector<>* shared_vectors() { return reinterpret_cast<Vector<>*>(shared_memory); }

// From sm_80 on, a copy to shared memory takes no register, and the thread does not wait for it.
// Its target is unwritten until the thread has committed and awaited the copy's group.
template <class Unit>
DEVICE void copy_async(Unit* shared, const Unit* global) {
#if __CUDA_ARCH__ >= 800
  const u32 to = __cvta_generic_to_shared(shared);
  const u64 from = __cvta_generic_to_global(global);
  if constexpr (sizeof(Unit) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else if constexpr (sizeof(Unit) >= 4)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(sizeof(Unit))
                 : "memory");
  else
#endif
    *shared = *global;
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the newest `PENDING` groups.
template <int PENDING>
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Asks L2 to drop these bytes first, so that they push out no logit that is read again.
DEVICE void store_evict_first(char* address, const Vector<>& vector) {
  __stcs(reinterpret_cast<uint4*>(address), reinterpret_cast<const uint4&>(vector));
}

// For a warp whose lanes hold adjacent vectors, and an `address` that may lie inside a vector.
// A lane completes its vector's end with the start of the next lane's, and stores that aligned.
// What has no neighbour goes singly. All lanes must call this, whether they have a vector or not.
DEVICE void store_shifted(char* address, const Vector<>& vector, bool has_previous, bool has_own,
                          bool has_next) {
  const int lane = threadIdx.x % WARP, shift = -u32(u64(address)) % 16;
  const uint4 own = reinterpret_cast<const uint4&>(vector);
  u32 words[8] = {own.x, own.y, own.z, own.w};
#pragma unroll
  for (int i = 0; i < 4; i++) words[4 + i] = __shfl_down_sync(WHOLE_WARP, words[i], 1);
  if (!has_own) return;

  has_previous &= lane > 0;
  has_next = shift == 0 || (has_next && lane < WARP - 1);
#pragma unroll
  for (int i = 0; i < WIDTH; i++)
    if (!(i * SIZE < shift ? has_previous : has_next))
      reinterpret_cast<Element*>(address)[i] = reinterpret_cast<const Element*>(&vector)[i];

  // Registers cannot be indexed, so the shift takes one step for each of its bits.
#pragma unroll
  for (int step = 2; step > 0; step /= 2)
#pragma unroll
    for (int i = 0; i < 4 + step; i++) words[i] = shift & 4 * step ? words[i + step] : words[i];
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = __funnelshift_r(words[i], words[i + 1], shift % 4 * 8);
  if (has_next)
    __stcs(reinterpret_cast<uint4*>(address + shift), {words[0], words[1], words[2], words[3]});
}
