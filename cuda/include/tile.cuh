// A block's tile of short rows, which moves through shared memory in 16-byte vectors. A row of ten
// classes is no whole number of vectors, but a tile of many rows is.
#pragma once
#include "operands.cuh"
#include "transfers.cuh"

// It keeps its operand's order: row by row, or for an IS_IMAGE class by class, with a pixel for
// each thread. A byte for each row, in `is_kept`, says if it is needed.
template <bool IS_IMAGE>
struct Tile {
  const Operand& operand;
  char* memory;
  int size, classes;  // the size of an element

  DEVICE char* at(int row, int j) const {
    return memory + (IS_IMAGE ? j * int(blockDim.x) + row : row * classes + j) * size;
  }
  DEVICE char* end(int capacity) const { return memory + (capacity * classes * size + 15 & -16); }

  // Calls `move(shared, global)` for each vector that holds a needed row. Memory moves no less than
  // 32 bytes anyway. Only the last tile can leave single bytes, which go the same way.
  template <class IsNeeded, class MoveVector, class MoveByte>
  DEVICE void for_each(i64 first, int rows, IsNeeded is_needed, MoveVector move,
                       MoveByte move_byte) const {
    const auto holds_needed = [&](int row, int end) {
      bool found = false;
      for (; row < end; row++) found |= is_needed(row);
      return found;
    };
    if (IS_IMAGE) {
      const int width = 16 / size, vectors = blockDim.x / width,
                row = threadIdx.x % vectors * width;
      if (row >= rows || !holds_needed(row, row + width)) return;
      char* const pixels = locate(operand, first + row);
#pragma unroll 1
      for (int j = threadIdx.x / vectors; j < classes; j += width)
        move(reinterpret_cast<uint4*>(at(row, j)),
             reinterpret_cast<uint4*>(pixels + j * operand.step));
      return;
    }
    const u32 row_bytes = classes * size, bytes = rows * row_bytes;
    char* const global = operand.address + first * row_bytes;
#pragma unroll 1
    for (u32 i = 16 * threadIdx.x; i + 16 <= bytes; i += 16 * blockDim.x)
      if (holds_needed(i / row_bytes, (i + 15) / row_bytes + 1))
        move(reinterpret_cast<uint4*>(memory + i), reinterpret_cast<uint4*>(global + i));
    const u32 rest = bytes / 16 * 16 + threadIdx.x;
    if (rest < bytes && is_needed(rest / row_bytes)) move_byte(memory[rest], global[rest]);
  }

  // The caller commits and awaits the copies.
  DEVICE void read(i64 first, int rows, const bool* is_kept) const {
    for_each(
        first, rows, [=](int row) { return is_kept[row]; },
        [](uint4* shared, uint4* global) { copy_async(shared, global); },
        [](char& shared, char& global) { shared = global; });
  }

  DEVICE void write(i64 first, int rows) const {
    for_each(
        first, rows, [](int) { return true; },
        [](uint4* shared, uint4* global) { *global = *shared; },
        [](char& shared, char& global) { global = shared; });
  }
};
