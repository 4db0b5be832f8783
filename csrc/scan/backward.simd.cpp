// A thread first runs its tree forward again, and keeps the state after each chunk. It then goes
// back through the chunks with the states' gradients, which add up where a path branches.
// The gradients of q and k are summed transposed, so that no state has to be.
#include "scan/chunk_pass.h"

namespace varlen::scan {
namespace {

template <class S>
class Backward {
  using V = Lanes<S>;

 public:
  Backward(const Job& job, const Tree& tree, int64_t team)
      : job_(job), tree_(tree), team_(team), pass_(job, tree, team, scratch_) {
    for (Rows<S>* each : {&z_, &d_output_, &d_u_, &d_z_}) *each = pass_.of_values(scratch_);
    for (Rows<S>* each : {&d_mixing_, &d_correction_, &d_qk_, &d_kk_})
      *each = pass_.square(scratch_);
    for (Rows<S>* each : {&q_turned_, &d_q_, &d_k_, &through_}) {
      *each = take_matrix<S>(scratch_, pass_.keys, tree.longest_step);
    }
    turned_ = take_matrix<S>(scratch_, pass_.values, tree.longest_step);
    d_states_ = pass_.take_states(scratch_, tree.slots);
    states_ = pass_.take_states(scratch_, std::ssize(tree.steps) - 1);
    kept_z_ =
        take_matrix<S>(scratch_, pass_.delta ? tree.rows * job.options.team : 0, pass_.values);
  }

  void run() {
    for (int64_t index = 0; index < std::ssize(tree_.steps); ++index) replay(index);
    for (int64_t index = std::ssize(tree_.steps) - 1; index >= 0; --index) go_back(index);
  }

 private:
  Rows<S> z_of(int64_t member) const {
    return pass_.delta ? from_row(kept_z_, member * tree_.rows + pass_.step.rows_before) : z_;
  }

  void replay(int64_t index) {
    const Step& step = tree_.steps[index];
    if (step.slot < 0 && !pass_.delta) return;
    pass_.read_keys(step, false);
    for (int64_t member = 0; member < job_.options.team; ++member) {
      const Rows<S> before = pass_.state_in(states_, step.before, member);
      pass_.read_gates(pass_.first_head + member);
      pass_.find_updates(pass_.first_head + member, before, z_of(member));
      if (step.slot >= 0) pass_.advance(before, pass_.state_in(states_, index, member));
    }
  }

  void go_back(int64_t index) {
    const Step& step = tree_.steps[index];
    const int64_t count = step.count;
    const int64_t keys = pass_.keys;
    pass_.read_keys(step, true);
    turn(count, keys, pass_.q, q_turned_);
    clear(count, d_qk_);
    if (pass_.delta) clear(count, d_kk_);
    clear(keys, d_q_);
    clear(keys, d_k_);
    for (int64_t member = 0; member < job_.options.team; ++member) go_back(index, member);

    add_product_by(Triangle::lower, keys, count, q_turned_, d_qk_, d_k_);
    turn(count, count, d_qk_, d_mixing_);
    add_product_by(Triangle::upper, keys, count, pass_.k_turned, d_mixing_, d_q_);
    if (pass_.delta) {
      turn(count, count, d_kk_, d_mixing_);
      each_vector<S>(count, count, [this](int64_t i, int64_t at) {
        store(d_kk_(i, at), load(d_kk_(i, at)) + load(d_mixing_(i, at)));
      });
      product(keys, count, count, as_is(pass_.k_turned), d_kk_, d_k_, Into::add);
    }
    turn(keys, count, d_q_, pass_.q);
    turn(keys, count, d_k_, pass_.k);
    write<S>(pass_.q, job_.options.scale, job_.gradients->q, step, team_);
    write<S>(pass_.k, 1, job_.gradients->k, step, team_);
  }

  void go_back(int64_t index, int64_t member) {
    const Step& step = pass_.step;
    const int64_t head = pass_.first_head + member;
    const Rows<S> before = pass_.state_in(states_, step.before, member);
    const Rows<S> d_after = pass_.state_in(d_states_, step.slot, member);
    const Rows<S> z = z_of(member);
    pass_.read_gates(head);
    pass_.find_mixing();
    if (!pass_.delta) read<S>(job_.tensors.v, step, head, 1, z);
    scale_rows(step.count, pass_.values, pass_.beta, z, pass_.u);
    read<S>(job_.tensors.output, step, head, 1, d_output_);
    std::fill_n(d_from_start_, padded<S>(step.count), S{0});
    std::fill_n(d_to_end_, padded<S>(step.count), S{0});

    back_to_updates(d_after);
    turn(step.count, pass_.values, pass_.u, turned_);
    back_within_chunk(head);
    if (d_after.first != nullptr) {
      through_state(d_after, pass_.to_end(), 1, pass_.k_turned, d_k_, d_to_end_);
    }
    if (before.first != nullptr) {
      const Step& earlier = tree_.steps[step.before];
      back_to_state(before, d_after, pass_.state_in(d_states_, earlier.slot, member),
                    earlier.last_follower == index ? Into::replace : Into::add);
    }
    finish_gates(head, z);
    finish_values(head, z);
  }

  void back_to_updates(Rows<S> d_after) const {
    const int64_t count = pass_.count;
    const int64_t width = pass_.values;
    if (d_after.first != nullptr) {
      product(count, width, pass_.keys, as_is(pass_.k), d_after, d_u_, Into::replace);
      scale_rows(count, width, pass_.to_end(), d_u_, d_u_);
    }
    triangle_product(count, width, turned_and_flipped(pass_.mixing, count),
                     flipped(d_output_, count), flipped(d_u_, count),
                     d_after.first == nullptr ? Into::replace : Into::add);
    if (!pass_.delta) return scale_rows(count, width, pass_.beta, d_u_, d_z_);
    substitute<S>(count, width, turned_and_flipped(pass_.correction, count),
                  {pass_.beta + count - 1, -1}, flipped(d_u_, count), flipped(d_z_, count));
  }

  // Begins the gradient of g[t] with the pairs j < t <= i, whose decays it is a part of. Taking
  // differences of running sums would lose a gradient that is near 0 in their rounding.
  [[gnu::noinline]] void back_within_chunk(int64_t head) const {
    const int64_t count = pass_.count;
    const bool delta = pass_.delta;
    product_triangle(count, pass_.values, as_is(d_output_), turned_, d_mixing_);
    if (delta) product_triangle(count, pass_.values, as_is(d_z_), turned_, d_correction_);
    V later[kMostChunkRows / kLanes<S>];
    std::fill_n(later, ceil_div<int64_t>(count, kLanes<S>), V{});
    for (int64_t i = count - 1; i >= 0; --i) {
      const S* decay = pass_.decay(i);
      // `weights` are `sign` times decay times the dots, which have the gradient `d_dots`.
      const auto add = [&](const S* weights, const S* d_weights, S sign, S* d_dots, int64_t end) {
        const auto at_vector = [&](int64_t at, V d_weight) {
          store(d_dots + at, fma(d_weight * sign, load(decay + at), load(d_dots + at)));
          V& pairs = later[at / kLanes<S>];
          return pairs = fma(d_weight, load(weights + at), pairs);
        };
        V total{};
        int64_t at = 0;
        for (; at + kLanes<S> <= i; at += kLanes<S>) total += at_vector(at, load(d_weights + at));
        return total +
               only_before(i, at, at_vector(at, only_before(end, at, load(d_weights + at))));
      };
      if (delta) add(pass_.correction(i), d_correction_(i), -1, d_kk_(i), i);
      const V sum = add(pass_.mixing(i), d_mixing_(i), 1, d_qk_(i), i + 1);
      entry(job_.gradients->g, i, head) = lane_sum(sum);
    }
  }

  // Column i of `d_inputs` gains sign decays[i] times that of state × turned_, and d_decays[i] the
  // dot product of that gain with the column of `inputs`.
  void through_state(Rows<S> state, const S* decays, S sign, Rows<S> inputs, Rows<S> d_inputs,
                     S* d_decays) const {
    const Rows<S> through = through_;
    product(pass_.keys, pass_.count, pass_.values, as_is(state), turned_, through, Into::replace);
    for (int64_t at = 0; at < pass_.count; at += kLanes<S>) {
      const V factor = load(decays + at) * sign;
      V sum = load(d_decays + at);
      for (int64_t row = 0, rows = pass_.keys; row < rows; ++row) {
        const V gain = load(through(row, at)) * factor;
        store(d_inputs(row, at), load(d_inputs(row, at)) + gain);
        sum = fma(gain, load(inputs(row, at)), sum);
      }
      store(d_decays + at, sum);
    }
  }

  void back_to_state(Rows<S> before, Rows<S> d_after, Rows<S> d_before, Into into) {
    const int64_t count = pass_.count;
    const int64_t width = pass_.values;
    if (d_after.first != nullptr) {
      V sum{};
      each_vector<S>(pass_.keys, width, [&](int64_t i, int64_t at) {
        sum = fma(load(before(i, at)), load(d_after(i, at)), sum);
      });
      d_from_start_[count - 1] = lane_sum(sum) * pass_.from_start[count - 1];
      pass_.carry(d_after, d_before, into);
      into = Into::add;
    }
    turn(count, width, d_output_, turned_);
    through_state(before, pass_.from_start, 1, q_turned_, d_q_, d_from_start_);
    scale_rows(count, width, pass_.from_start, d_output_, pass_.spare);
    product(pass_.keys, width, count, as_is(q_turned_), pass_.spare, d_before, into);
    if (!pass_.delta) return;
    turn(count, width, d_z_, turned_);
    through_state(before, pass_.from_start, -1, pass_.k_turned, d_k_, d_from_start_);
    S factors[kMostChunkRows];
    for (int64_t i = 0; i < count; ++i) factors[i] = -pass_.from_start[i];
    scale_rows(count, width, factors, d_z_, pass_.spare);
    product(pass_.keys, width, count, as_is(pass_.k_turned), pass_.spare, d_before, Into::add);
  }

  void finish_gates(int64_t head, Rows<S> z) const {
    S later = 0;
    S earlier = 0;
    for (int64_t i = 0, back = pass_.count - 1; back >= 0; ++i, --back) {
      later += d_from_start_[back];
      entry(job_.gradients->g, back, head) += later;
      entry(job_.gradients->g, i, head) += earlier;
      earlier += d_to_end_[i];
      entry(job_.gradients->beta, i, head) = dot(d_u_(i), z(i), pass_.values);
    }
  }

  void finish_values(int64_t head, Rows<S> z) const {
    if (job_.tensors.skip && job_.gradients->skip) {
      const S skip = job_.tensors.skip->template as<S>()[head];
      each_vector<S>(pass_.count, pass_.values, [&](int64_t i, int64_t at) {
        store(d_z_(i, at), load(d_z_(i, at)) + load(d_output_(i, at)) * skip);
      });
      for (int64_t i = 0; i < pass_.count; ++i) {
        entry(*job_.gradients->skip, i, head) = dot(d_output_(i), z(i), pass_.values);
      }
    }
    write<S>(d_z_, 1, job_.gradients->v, pass_.step, head);
  }

  void clear(int64_t rows, Rows<S> matrix) const {
    each_vector<S>(rows, pass_.count, [=](int64_t i, int64_t at) { store(matrix(i, at), V{}); });
  }

  S& entry(const TensorView& tensor, int64_t row, int64_t head) const {
    return tensor.as<S>()[(pass_.step.begin + row) * job_.heads + head];
  }

  const Job& job_;
  const Tree& tree_;
  int64_t team_;
  Scratch scratch_;
  ChunkPass<S> pass_;
  Rows<S> z_, d_output_, d_u_, d_z_;
  Rows<S> d_mixing_, d_correction_, d_qk_, d_kk_;
  Rows<S> q_turned_, d_q_, d_k_, through_;  // a column for each token
  Rows<S> turned_;                          // the same, of values
  Rows<S> d_states_, states_, kept_z_;
  S d_from_start_[kMostChunkRows] = {};  // of the logarithms of those decays
  S d_to_end_[kMostChunkRows] = {};
};

}  // namespace

template <>
void backward<kCpuLevel>(const Job& job) {
  job.for_each_team(
      [&]<class S>(S, const Tree& tree, int64_t team) { Backward<S>(job, tree, team).run(); });
}

}  // namespace varlen::scan
