// What all rules' kernels share: how a block finds its work, walks it and reduces it.
#ifndef OPTRULES_PRELUDE
#define OPTRULES_PRELUDE
#define DEVICE __device__ __forceinline__

using Word = long long;
constexpr int THREADS = 256;

// One loop, as a table of `rows` by `columns` positions. A reduction runs along each row, and a
// loop without one is a single row. A block takes `chunk` columns of THREADS / `lanes` rows.
struct Loop {
  Word function, first_block;
  Word gate_buffer, gate_offset;  // A boolean without which it is skipped, or an offset of -1.
  Word rows, columns, chunk, parts;
  Word lanes, lane_step;  // How many threads share a row, and how far apart their numbers are.
  Word contiguous, operand_count, rank;
  // An Operand for each operand follows. Then come the axes, innermost first: for each, its
  // length and every operand's stride in bytes.
};

struct Operand {
  Word buffer, offset, part_stride;
};

// W neighbouring elements, moved by 16-byte loads and stores.
template <typename T, int W>
struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Pack {
  T items[W];
  DEVICE T& operator[](int i) { return items[i]; }
};

template <int W>
struct Width {
  static constexpr int value = W;
};

template <typename T>
DEVICE T& global(Word address) {
  return *static_cast<T*>(__cvta_global_to_generic(address));
}

// What one thread knows of its block's work.
struct Task {
  const Loop* loop;
  // Each operand's address, in shared memory. Reading it afresh at each use spares registers.
  volatile Word* starts;
  int lanes, lane, lane_step;
  Word row, part;

  DEVICE Task(const Word* tables, const Word* loop_of_block, const Word* buffers, Word* room)
      : loop(reinterpret_cast<const Loop*>(tables + loop_of_block[blockIdx.x])), starts(room) {
    const unsigned block = blockIdx.x - unsigned(loop->first_block), parts = loop->parts;
    const int thread = threadIdx.x;
    lanes = loop->lanes, lane_step = loop->lane_step, lane = thread / lane_step % lanes;
    row = Word(block / parts) * (THREADS / lanes);
    row += lane_step == 1 ? thread / lanes : thread % lane_step;
    part = block % parts;
#pragma unroll 1
    for (int j = thread; j < loop->operand_count; j += THREADS) {
      const Operand& operand = operands()[j];
      starts[j] = buffers[operand.buffer] + operand.offset + part * operand.part_stride;
    }
    __syncthreads();
  }

  DEVICE bool is_skipped(const Word* buffers) const {
    return loop->gate_offset >= 0 && !global<bool>(buffers[loop->gate_buffer] + loop->gate_offset);
  }

  DEVICE const Operand* operands() const { return reinterpret_cast<const Operand*>(loop + 1); }

  template <typename T>
  DEVICE T& scalar(int operand) const {
    return global<T>(starts[operand]);
  }

  // Points the arrays at a position, whatever their strides.
  template <typename... Arrays>
  DEVICE void seek(Word position, Arrays&... arrays) const {
    const Word* axis = reinterpret_cast<const Word*>(operands() + loop->operand_count);
    ((arrays.offset = 0), ...);
#pragma unroll 1
    for (int inner = loop->rank - 1; inner > 0; --inner, axis += 1 + loop->operand_count) {
      const Word outer = position / axis[0], index = position - outer * axis[0];
      ((arrays.offset += index * axis[1 + arrays.operand]), ...);
      position = outer;
    }
    ((arrays.offset += position * axis[1 + arrays.operand]), ...);
  }

  // Calls `body` with the columns of this thread's elements: W at a time where the arrays are
  // contiguous and aligned, with UNROLL such calls overlapped, and otherwise one at a time.
  template <int W, int UNROLL, typename Body, typename... Arrays>
  DEVICE void walk(Body body, Arrays&... arrays) const {
    if (row >= loop->rows) return;
    Word column = part * loop->chunk;
    const Word end = column + loop->chunk < loop->columns ? column + loop->chunk : loop->columns;
    if (loop->contiguous && (arrays.template aligned<W>() && ...)) {
      const int packs = (end - column) / W;
#pragma unroll UNROLL
      for (int pack = threadIdx.x; pack < packs; pack += THREADS) {
        (arrays.move_to(column + Word(pack) * W), ...);
        body(Width<W>(), column + Word(pack) * W);
      }
      column += Word(packs) * W;
    }
#pragma unroll 1
    for (column += lane; column < end; column += lanes) {
      seek(row * loop->columns + column, arrays...);
      body(Width<1>(), column);
    }
  }

  // As `walk` over a single row, but each thread takes four neighbouring elements at a time, so a
  // warp has a block of 128. All threads then call `finish` together, even those with no element.
  template <typename Body, typename Finish, typename... Arrays>
  DEVICE void walk_blocks(Body body, Finish finish, Arrays&... arrays) const {
    const Word start = part * loop->chunk;
    const Word end = start + loop->chunk < loop->columns ? start + loop->chunk : loop->columns;
    const bool packs = loop->contiguous && (arrays.template aligned<4>() && ...);
#pragma unroll 1
    for (Word base = start; base < end; base += 4 * THREADS) {
      const Word first = base + 4 * threadIdx.x;
      if (packs && first + 4 <= end) {
        (arrays.move_to(first), ...);
        body(Width<4>(), first);
      } else {
#pragma unroll 1
        for (Word column = first; column < first + 4 && column < end; ++column) {
          seek(column, arrays...);
          body(Width<1>(), column);
        }
      }
      finish(first);
    }
  }
};

template <typename T>
struct Array {
  const Task& task;
  int operand;
  Word offset;

  DEVICE Array(const Task& task, int operand) : task(task), operand(operand) {}

  DEVICE void move_to(Word element) { offset = element * Word(sizeof(T)); }

  template <int W>
  DEVICE bool aligned() const {
    return task.starts[operand] % alignof(Pack<T, W>) == 0;
  }

  template <int W>
  DEVICE Pack<T, W>& pack() const {
    return global<Pack<T, W>>(task.starts[operand] + offset);
  }
};

template <typename T>
DEVICE T* shared_totals() {
  __shared__ T totals[THREADS];
  return totals;
}

// Combines the totals of each row's threads in a fixed order, and stores the result.
template <typename T, typename Fold>
DEVICE void reduce(const Task& task, int operand, T total, Fold fold) {
  T* totals = shared_totals<T>();
  totals[threadIdx.x] = total;
  for (int half = task.lanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (task.lane < half) {
      totals[threadIdx.x] = total = fold(total, totals[threadIdx.x + half * task.lane_step]);
    }
  }
  __syncthreads();
  if (task.lane == 0 && task.row < task.loop->rows) {
    Array<T> result(task, operand);
    task.seek(task.row * task.loop->columns, result);
    result.template pack<1>()[0] = total;
  }
}

// NumPy's meaning of these, where C++ has another or none. They keep NaN.
template <typename T>
DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename T>
DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <typename T>
DEVICE T clip(T a, T low, T high) {
  const T capped = a > high ? high : a;  // One nested choice would compile to branches.
  return a < low ? low : capped;
}

template <typename T>
DEVICE T sign(T a) {
  return a != a ? a : T((T(0) < a) - (a < T(0)));
}

template <typename T>
DEVICE T floor_mod(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T>
DEVICE T floor_div(T a, T b) {
  return b == 0 ? a / b : rint((a - floor_mod(a, b)) / b);
}

DEVICE Word floor_mod(Word a, Word b) {
  const Word rest = b ? a % b : 0;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

DEVICE Word floor_div(Word a, Word b) { return b ? (a - floor_mod(a, b)) / b : 0; }

// 16-bit floats, held as shorts. graph/bfloat16.py explains the rounding.
template <typename To, typename From>
DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DEVICE float from_bfloat16(unsigned short half) { return same_bits<float>(unsigned(half) << 16); }

DEVICE float from_float16(unsigned short half) {
  const unsigned size = half & 0x7FFF, shift = size < 0x7C00 ? 112 : 224;
  const float wide = size < 0x400 ? size * 0x1p-24f : same_bits<float>((size << 13) + (shift << 23));
  return half == size ? wide : -wide;
}

constexpr unsigned GOLDEN = 0x9E3779B9u;

DEVICE unsigned mixed(unsigned x) { return (x ^ x >> 15) * 0xBB67AE85u; }

DEVICE unsigned spread_bits(unsigned count, unsigned salt, unsigned position) {
  return position * GOLDEN + mixed(mixed(count * GOLDEN + salt));
}

DEVICE unsigned noise_bits(unsigned count, unsigned salt, unsigned position) {
  return mixed(spread_bits(count, salt, position));
}

DEVICE short to_bfloat16(float value, unsigned count, unsigned salt, unsigned position) {
  const unsigned noise = fabs(value) < 0x1.fep127f ? noise_bits(count, salt, position) >> 16 : 0;
  return value != value ? 0x7FC0 : (same_bits<unsigned>(value) + noise) >> 16;
}

DEVICE short to_float16(float value, unsigned count, unsigned salt, unsigned position) {
  const unsigned noise = noise_bits(count, salt, position) >> 19, bits = same_bits<unsigned>(value);
  const unsigned size = bits & 0x7FFFFFFF;
  const unsigned half = size < 113 << 23 ? (unsigned(fabs(value) * 0x1p37f) + noise) >> 13
                                         : minimum(((size + noise) >> 13) - (112 << 10), 0x7C00u);
  return (value != value ? 0x7E00 : half) | (bits ^ size) >> 16;
}

// Blocks of 128 floats in 8 bits. graph/blocks.py has the format.
struct Codes : Array<signed char> {
  Word padded_size;

  DEVICE Codes(const Task& task, int operand)
      : Array(task, operand), padded_size((task.loop->rows * task.loop->columns + 127) & -128) {}

  DEVICE unsigned short& header() const {
    return global<unsigned short>(task.starts[operand] + padded_size + (offset >> 7) * 2);
  }

  template <int W>
  DEVICE Pack<float, W> decoded() const {
    const unsigned both = header(), scale = both >> 1, sign_bit = (both & 1) << 7;
    Pack<signed char, W> held = pack<W>();
    Pack<float, W> values;
#pragma unroll
    for (int i = 0; i < W; ++i) {
      const unsigned size = held[i] & (255 - sign_bit), sign = (held[i] & sign_bit) << 24;
      values[i] = same_bits<float>((size ? (scale + size) << 20 : 0) | sign);
    }
    return values;
  }
};

DEVICE unsigned warp_max(unsigned x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, x);
#else
  for (int gap = 16; gap > 0; gap /= 2) x = maximum(x, __shfl_xor_sync(~0u, x, gap));
  return x;
#endif
}

// Collects a thread's four values, which its warp then stores as a block.
struct Encoder {
  unsigned first_noise, bits[4] = {};
  bool is_wanted;

  // `seeds` is the first of the operands that hold the step count, the salt and the condition.
  DEVICE Encoder(const Task& task, int seeds)
      : first_noise(spread_bits(task.scalar<int>(seeds), task.scalar<int>(seeds + 1), 0)),
        is_wanted(task.scalar<bool>(seeds + 2)) {}

  // An index that is known only at run time would move `bits` out of registers.
  DEVICE void put(int index, float value) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = i == index ? same_bits<unsigned>(value) : bits[i];
  }

  DEVICE void store(Codes& codes, Word first) {
    unsigned sizes[4], largest = 0, highest_bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sizes[i] = minimum(bits[i] & 0x7FFFFFFF, 0x7F7u << 20);
      largest = maximum(largest, sizes[i]), highest_bits = maximum(highest_bits, bits[i]);
    }
    const bool has_signs = warp_max(highest_bits) > 0x80000000;
    const int scale = maximum(int((warp_max(largest) + 0xFFFFF) >> 20) - (has_signs ? 127 : 255), 0);
    const unsigned lowest = (scale + 1) << 20;
    const auto noise = [&](int i) { return (first_noise + unsigned(first + i) * GOLDEN) >> 12; };
    const auto rounded = [&](int i) { return int((sizes[i] + noise(i)) >> 20) - scale; };
    Pack<signed char, 4> held;
    if (has_signs) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float chance = noise(i) * (0x1p-20f * same_bits<float>(lowest));
        const int code = sizes[i] < lowest ? sizes[i] > same_bits<unsigned>(chance) : rounded(i);
        held[i] = code ? code | (bits[i] >> 24 & 128) : 0;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) held[i] = maximum(rounded(i), int(minimum(sizes[i], 1u)));
    }
    if (is_wanted && first < codes.padded_size) {
      codes.move_to(first);
      codes.pack<4>() = held;
      if (threadIdx.x % 32 == 0) codes.header() = 2 * scale + has_signs;
    }
    bits[0] = bits[1] = bits[2] = bits[3] = 0;  // A tail is padded with zeros.
  }
};

// Words travel to the device as a kernel's argument, because a copy from the host may wait.
struct Parcel {
  Word words[500];
};

extern "C" __global__ void deliver(Word* target, Word count, const Parcel parcel) {
  for (int i = threadIdx.x; i < count; i += THREADS) target[i] = parcel.words[i];
}
#endif
