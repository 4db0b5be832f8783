#include "scan/chunk_pass.h"

namespace varlen::scan {
namespace {

template <class S>
void run_team(const Job& job, const Tree& tree, int64_t team) {
  Scratch scratch;
  ChunkPass<S> pass(job, tree, team, scratch);
  const Rows<S> z = pass.of_values(scratch);
  const Rows<S> output = pass.of_values(scratch);
  const Rows<S> states = pass.take_states(scratch, tree.slots);
  for (const Step& step : tree.steps) {
    pass.read_keys(step, true);
    const int64_t slot_before = step.before < 0 ? -1 : tree.steps[step.before].slot;
    for (int64_t member = 0; member < job.options.team; ++member) {
      const int64_t head = pass.first_head + member;
      const Rows<S> before = pass.state_in(states, slot_before, member);
      pass.read_gates(head);
      pass.find_mixing();
      pass.find_updates(head, before, z);
      if (before.first != nullptr) {
        product(step.count, pass.values, pass.keys, as_is(pass.q), before, output, Into::replace);
        scale_rows(step.count, pass.values, pass.from_start, output, output);
      }
      triangle_product(step.count, pass.values, as_is(pass.mixing), pass.u, output,
                       before.first == nullptr ? Into::replace : Into::add);
      if (job.tensors.skip) {
        const S skip = job.tensors.skip->as<S>()[head];
        each_vector<S>(step.count, pass.values, [=](int64_t i, int64_t at) {
          store(output(i, at), load(output(i, at)) + load(z(i, at)) * skip);
        });
      }
      write<S>(output, 1, job.tensors.output, step, head);
      if (step.slot >= 0) pass.advance(before, pass.state_in(states, step.slot, member));
    }
  }
}

}  // namespace

template <>
void forward<kCpuLevel>(const Job& job) {
  job.for_each_team(
      [&]<class S>(S, const Tree& tree, int64_t team) { run_team<S>(job, tree, team); });
}

}  // namespace varlen::scan
