#include "store/shard_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <limits>
#include <map>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"

namespace varlen {
namespace {

constexpr size_t kBlock = 1 << 16;

// A section that is being written. All but the first wait in nameless files beside the shard.
class Section {
 public:
  Section(std::string path, bool nameless) : path_(std::move(path)) {
    const std::string name = nameless ? path_ + ".section" : path_;
    descriptor_ = open(name.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (descriptor_ < 0) fail_with_errno();
    if (nameless) unlink(name.c_str());
  }
  Section(const Section&) = delete;
  Section& operator=(const Section&) = delete;
  ~Section() { close(descriptor_); }

  void write_at(int64_t offset, std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
      if (written < 0 && errno == EINTR) continue;
      if (written < 0) fail_with_errno();
      offset += written;
      bytes = bytes.subspan(written);
    }
    size_ = std::max(size_, offset);
  }

  template <class Values>
  void append(const Values& values) {
    write_at(size_, std::as_bytes(std::span(values)));
  }

  void copy_to(Section& target, int64_t offset) const {
    std::vector<std::byte> block(4 * kBlock);
    for (int64_t done = 0; done < size_;) {
      const ssize_t count = pread(descriptor_, block.data(), block.size(), done);
      if (count < 0 && errno == EINTR) continue;
      if (count == 0) errno = EIO;
      if (count <= 0) fail_with_errno();
      target.write_at(offset + done, std::span(block).first(count));
      done += count;
    }
  }

 private:
  [[noreturn]] void fail_with_errno() const {
    throw std::system_error(errno, std::generic_category(), path_);
  }

  std::string path_;
  int descriptor_;
  int64_t size_ = 0;
};

void require_offsets(std::span<const int64_t> offsets, size_t total, int64_t least_step) {
  bool valid = !offsets.empty() && offsets.front() == 0 && std::cmp_equal(offsets.back(), total);
  for (size_t i = 1; valid && i < offsets.size(); ++i) {
    valid = offsets[i] >= offsets[i - 1] + least_step && offsets[i] <= offsets.back();
  }
  require(valid, "ShardWriter: offsets must rise from 0 to ", total);
}

void require_valid(const CattedSamples& samples, const ShardHeader& header) {
  const ShardKind kind = header.kind;
  require_offsets(samples.offsets, samples.ids.size(), 1);
  constexpr size_t kMost = std::numeric_limits<uint32_t>::max();
  require(header.tokens + samples.ids.size() <= kMost && header.cuts + samples.cuts.size() <= kMost,
          "ShardWriter: a shard holds at most ", kMost, " tokens");
  uint32_t bits = 0;
  for (const int32_t id : samples.ids) bits |= id;
  require(bits >> (kind.id_bytes == 2 ? 16 : 31) == 0, "ShardWriter: an id is out of range");
  require(samples.given_labels.size() == (kind.given_labels != 0 ? samples.ids.size() : 0),
          "ShardWriter: the labels do not match the ids");
  if (kind.cuts_mark == CutsMark::nothing) {
    return require(samples.cuts.empty(), "ShardWriter: this shard takes no cuts");
  }
  require(samples.cut_offsets.size() == samples.offsets.size(), "ShardWriter: cuts are missing");
  require_offsets(samples.cut_offsets, samples.cuts.size(), 0);
  for (size_t i = 0; i + 1 < samples.offsets.size(); ++i) {
    const auto first = samples.cuts.begin() + samples.cut_offsets[i];
    const auto last = samples.cuts.begin() + samples.cut_offsets[i + 1];
    const int64_t length = samples.offsets[i + 1] - samples.offsets[i];
    require(std::is_sorted(first, last) && (first == last || last[-1] <= length),
            "ShardWriter: the cuts of sample ", i, " must rise within it");
  }
}

}  // namespace

struct ShardWriter::State {
  State(const std::string& path, ShardKind kind)
      : file(path, false), given_labels(path, true), index(path, true), cuts(path, true) {
    header.kind = kind;
  }

  void append_ids(std::span<const int32_t> ids) {
    if (header.kind.id_bytes == 4) return file.append(ids);
    std::vector<uint16_t> narrow;
    for (size_t done = 0; done < ids.size(); done += kBlock) {
      const auto block = ids.subspan(done, std::min(kBlock, ids.size() - done));
      narrow.assign(block.begin(), block.end());
      file.append(narrow);
    }
  }

  void append_entries(const CattedSamples& samples) {
    std::vector<uint32_t> entries;
    for (size_t i = 1; i < samples.offsets.size(); ++i) {
      entries.push_back(header.tokens + samples.offsets[i]);
      if (header.kind.cuts_mark != CutsMark::nothing) {
        entries.push_back(header.cuts + samples.cut_offsets[i]);
      }
      const size_t length = samples.offsets[i] - samples.offsets[i - 1];
      ++(length < short_counts.size() ? short_counts[length] : long_counts[length]);
    }
    index.append(entries);
  }

  std::vector<uint32_t> length_counts() const {
    std::vector<uint32_t> pairs;
    for (uint32_t length = 0; length < short_counts.size(); ++length) {
      if (short_counts[length] != 0) pairs.insert(pairs.end(), {length, short_counts[length]});
    }
    for (const auto& [length, count] : long_counts) pairs.insert(pairs.end(), {length, count});
    return pairs;
  }

  ShardHeader header;
  Section file;
  Section given_labels;
  Section index;
  Section cuts;
  std::vector<uint32_t> short_counts = std::vector<uint32_t>(kBlock);
  std::map<uint32_t, uint32_t> long_counts;
};

ShardWriter::ShardWriter(const std::string& path, ShardKind kind) {
  require(kind.id_bytes == 2 || kind.id_bytes == 4, "ShardWriter: ids have 2 or 4 bytes");
  state_ = std::make_unique<State>(path, kind);
  state_->file.append(std::array<std::byte, sizeof(ShardHeader)>{});
  state_->index.append(std::vector<uint32_t>(ShardLayout(state_->header).index_stride));
}

ShardWriter::~ShardWriter() = default;

void ShardWriter::append(const CattedSamples& samples) {
  require(state_ != nullptr, "ShardWriter: the shard is finished");
  ShardHeader& header = state_->header;
  require_valid(samples, header);
  state_->append_ids(samples.ids);
  state_->given_labels.append(samples.given_labels);
  state_->append_entries(samples);
  state_->cuts.append(samples.cuts);
  header.samples += samples.offsets.size() - 1;
  header.tokens += samples.ids.size();
  header.cuts += samples.cuts.size();
}

void ShardWriter::finish() {
  require(state_ != nullptr, "ShardWriter: the shard is finished");
  const std::unique_ptr<State> state = std::move(state_);
  const std::vector<uint32_t> counts = state->length_counts();
  state->header.distinct_lengths = counts.size() / 2;
  const ShardLayout layout(state->header);
  state->given_labels.copy_to(state->file, layout.given_labels);
  state->index.copy_to(state->file, layout.index);
  state->cuts.copy_to(state->file, layout.cuts);
  state->file.write_at(layout.length_counts, std::as_bytes(std::span(counts)));
  state->file.write_at(layout.trailer, std::as_bytes(std::span(kStoreMagic)));
  state->file.write_at(0, std::as_bytes(std::span(&state->header, 1)));
}

}  // namespace varlen
