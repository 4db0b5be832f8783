// Forward, a thread takes some rows. Backward, it takes some channels through all rows from the
// last to the first, and carries along what the rows before the current one are still owed.
#include "convolution/convolution.h"

#include "activation/smooth.h"
#include "base/parallel.h"
#include "base/row_sweep.h"
#include "base/scratch.h"

namespace varlen::convolution {
namespace {

constexpr int64_t kMostChannels = 512;  // whose sums stay in the L1 cache
constexpr int64_t kRowsAhead = 2;

// The rows that one row's result is made of, from one channel on.
template <class T>
class Window {
 public:
  Window(const Job& job, int64_t channel, Scratch& scratch)
      : job_(job),
        x_(job.tensors.x.as<T>() + channel),
        weights_(job.tensors.weights.as<Compute<T>>() + channel),
        stride_(job.channels),
        taps_(job.taps),
        rows_(scratch.take<const T*>(job.taps)) {}

  void move_to(int64_t row) {
    for (count_ = 0; count_ < taps_ && row >= 0; row = job_.previous[row]) {
      rows_[count_++] = x_ + row * job_.tensors.x.strides[0];
    }
  }

  int64_t count() const { return count_; }
  const T* row(int64_t tap) const { return rows_[tap]; }
  const Compute<T>* weights(int64_t tap) const { return weights_ + tap * stride_; }

  VARLEN_INLINE Lanes<T> sum(auto place) const {
    Lanes<T> total = place.get(weights(taps_));
    for (int64_t tap = 0; tap < count_; ++tap) {
      total = fma(place.get(rows_[tap]), place.get(weights(tap)), total);
    }
    return total;
  }

 private:
  const Job& job_;
  const T* x_;
  const Compute<T>* weights_;
  int64_t stride_, taps_;
  const T** rows_;
  int64_t count_ = 0;
};

template <class T>
[[gnu::flatten]] void forward(const Job& job, int64_t begin, int64_t end) {
  Scratch scratch;
  Window<T> window(job, 0, scratch);
  const bool silu = job.silu;
  for (int64_t row = begin; row < end; ++row) {
    window.move_to(row);
    T* output = job.tensors.output.as<T>() + row * job.tensors.output.strides[0];
    sweep<T>(job.channels, [&](auto place) {
      const Lanes<T> sum = window.sum(place);
      place.put(output, silu ? activation::Silu<T>{}.value(sum) : sum);
    });
  }
}

// Row 0 stands in for those before it.
template <class T>
T* row_of(const TensorView& tensor, int64_t row) {
  return tensor.as<T>() + std::max<int64_t>(row, 0) * tensor.strides[0];
}

template <class T>
[[gnu::flatten]] void backward(const Job& job, int64_t channel, int64_t width) {
  using S = Compute<T>;
  const auto& segments = job.segments.all();
  const int64_t taps = job.taps;
  const bool silu = job.silu;
  // One more cache line, since rows a power of two apart would crowd into a few cache sets.
  const int64_t stride = round_up<int64_t>(width, 16) + 16;
  Scratch scratch;
  Window<T> window(job, channel, scratch);
  const auto zeros = [&](int64_t count) {
    return std::fill_n(scratch.take<S>(count), count, S{0}) - count;
  };
  S* sums = zeros((taps + 1) * stride);
  S* d_sums = scratch.take<S>(stride);
  // For each segment, what its last rows are owed: row j is that of the row j places back.
  const bool branches = job.segments.has_parents();
  const int64_t debt = taps * stride;
  S* debts = zeros(debt * (branches ? std::ssize(segments) : 1));

  for (int64_t index = std::ssize(segments) - 1; index >= 0; --index) {
    const Segments::Segment& segment = segments[index];
    S* owed = debts + (branches ? index * debt : 0);
    for (int64_t row = segment.begin + segment.length - 1; row >= segment.begin; --row) {
      window.move_to(row);
      const T* d_output = row_of<T>(job.tensors.output, row) + channel;
      T* d_x = row_of<T>(job.gradients->x, row) + channel;
      const T* ahead[] = {row_of<T>(job.tensors.x, row - taps - kRowsAhead) + channel,
                          row_of<T>(job.tensors.output, row - kRowsAhead) + channel,
                          row_of<T>(job.gradients->x, row - kRowsAhead) + channel};
      // The slope takes long enough to hide the fetching, which all at once would stall.
      sweep<T>(width, [=](auto place) {
        for (const T* each : ahead) __builtin_prefetch(each + place.at, 0, 2);
        Lanes<T> d_sum = place.get(d_output);
        if (silu) d_sum *= activation::Silu<T>{}.slope(window.sum(place));
        store(d_sums + place.at, d_sum);
        store(sums + debt + place.at, load(sums + debt + place.at) + d_sum);
      });
      for (int64_t tap = 0; tap < window.count(); ++tap) {
        const auto pass_on = [&](auto* target) {
          sweep<T>(width, [d_sums, target, x = window.row(tap), weights = window.weights(tap),
                           sums = sums + tap * stride, owed = owed + tap * stride](auto place) {
            const Lanes<T> d_sum = load(d_sums + place.at);
            place.put(sums, fma(d_sum, place.get(x), place.get(sums)));
            place.put(target, fma(d_sum, place.get(weights), place.get(owed)));
          });
        };
        tap == 0 ? pass_on(d_x) : pass_on(owed + (tap - 1) * stride);
      }
      if (window.count() < taps) std::fill_n(owed + (window.count() - 1) * stride, stride, S{0});
    }
    if (segment.parent < 0) continue;
    S* parent = debts + segment.parent * debt;
    sweep<S>(debt, [&](auto place) { place.put(parent, place.get(parent) + place.get(owed)); });
  }
  for (int64_t tap = 0; tap <= taps; ++tap) {
    S* result = job.gradients->weights.as<S>() + tap * job.channels + channel;
    std::copy_n(sums + tap * stride, width, result);
  }
}

}  // namespace

template <>
void run_on_cpu<kCpuLevel>(const Job& job) {
  const int64_t rows = job.segments.rows();
  with_float_type(job.tensors.x.dtype, [&]<class T>(std::type_identity<T>) {
    if (job.gradients == nullptr) {
      return parallel_for(rows, kRowGrain / std::max<int64_t>(job.channels, 1) + 1,
                          [&](int64_t begin, int64_t end) { forward<T>(job, begin, end); });
    }
    parallel_for(job.channels, 64, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += kMostChannels) {
        backward<T>(job, begin, std::min(kMostChannels, end - begin));
      }
    });
  });
}

}  // namespace varlen::convolution
