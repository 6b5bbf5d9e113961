// Lets the host's compiler build the kernels' own text. device.cpp runs the result.
#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // One block runs at a time.
#define __cvta_global_to_generic(address) reinterpret_cast<void*>(address)

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;
void __syncthreads();

// All of a block's threads must call it together, which is more than a GPU asks.
inline unsigned __shfl_xor_sync(unsigned, unsigned value, int gap) {
  static unsigned values[256];
  values[threadIdx.x] = value;
  __syncthreads();
  value = values[threadIdx.x ^ gap];
  __syncthreads();
  return value;
}
