#include "activation/prelu_sums.h"

#include <algorithm>

#include "activation/forms.h"

namespace varlen::activation {
namespace {

// So many sums stay in the first cache while their rows go by.
constexpr int64_t kColumns = 4096;

template <class T>
void sum_columns(const PreluSums& job, int64_t part, int64_t column, int64_t columns) {
  auto* sums = static_cast<Compute<T>*>(job.sums) + part * job.width + column;
  const T* factors = static_cast<const T*>(job.factors) + column;
  std::fill_n(sums, columns, 0);
  const int64_t end = std::min(job.count, (part + 1) * job.span);
  for (int64_t start = part * job.span + column; start < end; start += job.width) {
    const T* x = static_cast<const T*>(job.x) + start;
    const T* grad = static_cast<const T*>(job.grad) + start;
    T* x_grad = static_cast<T*>(job.x_grad) + start;
    const int64_t count = std::min(columns, end - start);
    for (int64_t at = 0; at < count; at += kLanes<T>) {
      const Lanes<T> in[] = {load(x + at), load(factors + at)};
      Lanes<T> out[2];
      Prelu().backward(in, load(grad + at), out);
      store(x_grad + at, out[0]);
      store(sums + at, load(sums + at) + out[1]);
    }
  }
}

}  // namespace

template <>
void prelu_sums_on_cpu<kCpuLevel>(const PreluSums& job, int64_t begin, int64_t end) {
  while (begin < end) {
    const int64_t column = begin % job.width;
    const int64_t columns = std::min({kColumns, job.width - column, end - begin});
    with_float_type(job.dtype, [&]<class T>(std::type_identity<T>) {
      sum_columns<T>(job, begin / job.width, column, columns);
    });
    begin += columns;
  }
}

}  // namespace varlen::activation
