// What both directions compute of a chunk. With S the state before it, u = beta z, e[i] the decay
// up to and with token i, and D[i][j] the decay from after token j up to and with i:
//
//   z[i] = v[i] − e[i] Sᵀk[i] − Σ D[i][j] (k[i]·k[j]) u[j] over j < i       (or just v[i])
//   output[i] = e[i] Sᵀq[i] + Σ D[i][j] (q[i]·k[j]) u[j] over j <= i
//   the state after it = e[last] S + Σ D[last][j] k[j] ⊗ u[j]
//
// Decays are only ever multiplied, so that none overflows, and one near 0 spoils no other.
#pragma once

#include "base/math.h"
#include "scan/matrices.h"
#include "scan/scan.h"

namespace varlen::scan {
inline namespace VARLEN_LANES {

template <class S>
struct ChunkPass {
  using V = Lanes<S>;
  static constexpr int64_t kBandRows = 16;

  ChunkPass(const Job& job, const Tree& tree, int64_t team, Scratch& scratch)
      : job(job),
        delta(job.options.delta),
        keys(job.key_width),
        values(job.value_width),
        most_rows(tree.longest_step),
        first_head(team * job.options.team),
        group(first_head / (job.heads / job.tensors.q.shape[1])),
        q(take_matrix<S>(scratch, most_rows, keys)),
        k(take_matrix<S>(scratch, most_rows, keys)),
        k_turned(take_matrix<S>(scratch, keys, most_rows)),
        qk(square(scratch)),
        kk(square(scratch)),
        decay(square(scratch)),
        mixing(square(scratch)),
        correction(square(scratch)),
        u(of_values(scratch)),
        spare(of_values(scratch)) {}

  Rows<S> square(Scratch& scratch) const { return take_matrix<S>(scratch, most_rows, most_rows); }
  Rows<S> of_values(Scratch& scratch) const { return take_matrix<S>(scratch, most_rows, values); }

  // Room for `count` states of each head of the team.
  Rows<S> take_states(Scratch& scratch, int64_t count) const {
    return take_matrix<S>(scratch, count * job.options.team * keys, values);
  }

  // Has no `first` if `index` is -1.
  Rows<S> state_in(Rows<S> states, int64_t index, int64_t member) const {
    return index < 0 ? Rows<S>{} : from_row(states, (index * job.options.team + member) * keys);
  }

  // Begins a chunk, for all the team's heads.
  void read_keys(const Step& next, bool with_queries) {
    step = next;
    count = next.count;
    read<S>(job.tensors.k, step, group, 1, k);
    if (delta || with_queries) turn(count, keys, k, k_turned);
    if (delta) product_triangle(count, keys, as_is(k), k_turned, kk);
    if (!with_queries) return;
    read<S>(job.tensors.q, step, group, job.options.scale, q);
    product_triangle(count, keys, as_is(q), k_turned, qk);
  }

  // Begins a head.
  [[gnu::noinline]] void read_gates(int64_t head) {
    alignas(64) S own[kMostChunkRows];
    alignas(64) S from_top[kMostChunkRows];  // of its band
    double sum = 0;
    double band_sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = (step.begin + i) * job.heads + head;
      beta[i] = job.tensors.beta.as<S>()[place];
      own[i] = job.tensors.g.as<S>()[place];
      from_start[i] = sum += own[i];
      from_top[i] = band_sum = own[i] + (i % kBandRows == 0 ? 0 : band_sum);
    }
    for (S* logs : {own, from_top, from_start}) {
      std::fill(logs + count, logs + padded<S>(count), S{0});
      each_vector<S>(1, count,
                     [=](int64_t, int64_t at) { store(logs + at, flushed(exp(load(logs + at)))); });
    }
    for (int64_t top = 0; top < count; top += kBandRows) find_decays(top, own, from_top);
    if (!delta) return;
    fill_triangle(count, false, correction, [kk = kk, decay = decay](int64_t i, int64_t at) {
      return -load(kk(i, at)) * load(decay(i, at));
    });
  }

  // A band of rows of D. Left of its own square, it takes one factor from the row above the band,
  // since a rounding for each token between j and i would add up in a long chunk.
  [[gnu::noinline]] void find_decays(int64_t top, const S* own, const S* from_top) const {
    const int64_t end = std::min(count, top + kBandRows);
    const Rows<S> to = decay;
    for (int64_t i = top; i < end; ++i) {
      const S factor = from_top[i];
      for (int64_t at = 0; at < top; at += kLanes<S>) {
        store(to(i, at), flushed(load(to(top - 1, at)) * factor));
      }
    }
    for (int64_t at = top; at < end; at += kLanes<S>) {
      V row{};
      for (int64_t i = at; i < end; ++i) {
        const V one = splat<V>(1);
        row = flushed(row * own[i]) + (only_before(i + 1, at, one) - only_before(i, at, one));
        store(to(i, at), row);
      }
    }
  }

  [[gnu::noinline]] void find_mixing() const {
    fill_triangle(count, true, mixing, [qk = qk, decay = decay](int64_t i, int64_t at) {
      return load(qk(i, at)) * load(decay(i, at));
    });
  }

  // Writes z and u.
  void find_updates(int64_t head, Rows<S> before, Rows<S> z) const {
    read<S>(job.tensors.v, step, head, 1, z);
    if (!delta) return scale_rows(count, values, beta, z, u);
    if (before.first != nullptr) {
      product(count, values, keys, as_is(k), before, spare, Into::replace);
      each_vector<S>(count, values, [&, spare = spare](int64_t i, int64_t at) {
        store(z(i, at), load(z(i, at)) - load(spare(i, at)) * from_start[i]);
      });
    }
    substitute<S>(count, values, as_is(correction), {beta, 1}, z, u);
  }

  void advance(Rows<S> before, Rows<S> after) const {
    if (before.first != nullptr) carry(before, after, Into::replace);
    scale_rows(count, values, to_end(), u, spare);
    product(keys, values, count, turned(k), spare, after,
            before.first == nullptr ? Into::replace : Into::add);
  }

  // A state, or its gradient, decays across the whole chunk.
  void carry(Rows<S> from, Rows<S> to, Into into) const {
    each_vector<S>(keys, values, [=, factor = from_start[count - 1]](int64_t i, int64_t at) {
      const V value = load(from(i, at)) * factor;
      store(to(i, at), into == Into::add ? value + load(to(i, at)) : value);
    });
  }

  const S* to_end() const { return decay(count - 1); }

  // Arithmetic on subnormal numbers is slow, and decays this small no longer count.
  VARLEN_INLINE static V flushed(V x) {
    return select(x < static_cast<S>(kIsDouble<V> ? 0x1p-400 : 0x1p-60), V{}, x);
  }

  const Job& job;
  bool delta;
  int64_t keys, values;  // the widths
  int64_t most_rows;     // of a chunk
  int64_t first_head, group;
  Step step{};
  int64_t count = 0;
  Rows<S> q, k, k_turned, qk, kk;
  Rows<S> decay;       // D
  Rows<S> mixing;      // what u[j] adds to output[i]
  Rows<S> correction;  // what u[j] adds to z[i]
  Rows<S> u, spare;
  S from_start[kMostChunkRows] = {};  // e
  S beta[kMostChunkRows] = {};
};

}  // namespace VARLEN_LANES
}  // namespace varlen::scan
