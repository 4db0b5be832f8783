// A stack that takes turns with its owner's, and that the sanitizers take for a thread.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <vector>

// Each is null unless its sanitizer is linked in.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber

namespace varlen::simulator {

// What a fiber did before release() happens before what another does after acquire().
class Order {
 public:
  void release() {
    if (__tsan_release != nullptr) __tsan_release(this);
  }
  void acquire() {
    if (__tsan_acquire != nullptr) __tsan_acquire(this);
  }
};

class Fiber {
 public:
  // `body` must call entered() first, and never return.
  explicit Fiber(void (*body)()) : stack_(256 << 10) {
    getcontext(&own_.context);
    own_.context.uc_stack = {.ss_sp = stack_.data(), .ss_flags = 0, .ss_size = stack_.size()};
    makecontext(&own_.context, body, 0);
    own_.stack = stack_.data();
    own_.stack_bytes = stack_.size();
    if (__tsan_create_fiber != nullptr) own_.thread = __tsan_create_fiber(0);
  }
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // For the owner: runs the fiber until it pauses.
  void resume() {
    if (__tsan_get_current_fiber != nullptr) owner_.thread = __tsan_get_current_fiber();
    pass(owner_, own_);
  }

  // For the fiber.
  void entered() { arrive(nullptr, owner_); }
  void pause() { pass(own_, owner_); }

 private:
  struct Side {
    ucontext_t context;
    const void* stack;
    size_t stack_bytes;
    void* thread;
  };

  // Not swapcontext, at which ASan forgets the bounds of the variables on the stack.
  static void pass(Side& from, Side& to) {
    void* locals = nullptr;
    volatile bool back = false;
    getcontext(&from.context);
    if (back) return arrive(locals, to);
    back = true;
    if (__sanitizer_start_switch_fiber != nullptr) {
      __sanitizer_start_switch_fiber(&locals, to.stack, to.stack_bytes);
    }
    if (to.thread != nullptr) __tsan_switch_to_fiber(to.thread, __tsan_switch_to_fiber_no_sync);
    setcontext(&to.context);
  }

  static void arrive(void* locals, Side& left) {
    if (__sanitizer_finish_switch_fiber == nullptr) return;
    __sanitizer_finish_switch_fiber(locals, &left.stack, &left.stack_bytes);
  }

  std::vector<char> stack_;
  Side own_ = {};
  Side owner_ = {};
};

}  // namespace varlen::simulator
